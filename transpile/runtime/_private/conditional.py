"""A higher-order operator that runs an arm only if it is taken, in forward and in backward.

`torch.cond` runs the arm again for its gradients. That costs a forward pass, and draws another
dropout mask. Here one `cond` gives out what backward needs, and a second one takes it.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.utils import reenter_make_fx
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import (
    PythonFunctionalizeAPI,
    disable_functional_mode,
)
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    get_proxy_mode,
    track_tensor_tree,
)
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._python_dispatch import _detect_infra_mode
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from transpile.runtime._private import joint_graphs, nodes
from transpile.runtime._private.joint_graphs import JointGraph, Symbols, value_of
from transpile.runtime._private.operators import IN_ORDER, NAMESPACE


class _RunIf(HigherOrderOperator):
    def __call__(
        self, taken: Tensor, arm: GraphModule, zeros: GraphModule, draws: bool, *operands: Any
    ) -> tuple[Tensor, ...]:
        """The arm's results, or zeros. The operands include each symbol in the arm's sizes."""
        if not is_fake(taken):
            return (arm if taken else zeros)(*operands)  # type: ignore[no-any-return]
        if get_proxy_mode() is None:
            return tuple(map(torch.clone, arm(*operands)))
        joint = joint_graphs.of(arm, operands)
        # Inductor keeps tagged operators in order, but does not look for draws inside a `cond`.
        taken = IN_ORDER(taken) if draws else taken
        given, count = _apply_arm(joint, taken, *operands), len(joint.results)
        flags = {flag.device: IN_ORDER(flag) if draws else flag for flag in given[count:]}
        return tuple(torch.where(flags[t.device], t, t.new_zeros(())) for t in given[:count])


RUN_IF = _RunIf(f"{NAMESPACE}_run_if")  # type: ignore[no-untyped-call]


def is_checkpoint(node: Node) -> bool:
    return node.target is tag_activation_checkpoint


def checkpointed(body: GraphModule, *operands: Any, **options: Any) -> Any:
    """Run as Python, torch's operator would draw other numbers when it recomputes."""
    if any(map(is_fake, nodes.tensors_in(operands))):
        return tag_activation_checkpoint(body, *operands, **options)
    return checkpoint(body, *operands, use_reentrant=False)


def zeros_for(arm: Graph) -> Graph:
    """A graph with the same inputs, that gives zeros for each result. Only while Dynamo traces."""
    graph, symbols = Graph(), {}
    for source in arm.find_nodes(op="placeholder"):
        own = graph.node_copy(source)
        if _is_symbol(size := nodes.example(source)):
            symbols[size.node.expr] = Proxy(own, GraphAppendingTracer(graph))
    with nodes.faking():
        examples = [torch.empty_like(nodes.example(node)) for node in nodes.results_of(arm)]
    results = []
    for like in examples:
        layout = map_aggregate(
            (_sizes(like.shape, symbols), _sizes(like.stride(), symbols)),
            lambda size: getattr(size, "node", size),
        )
        kind: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
        empty = graph.call_function(torch.empty_strided, layout, kind)
        empty.meta["example_value"] = like  # AOTAutograd's cache takes only a tensor's methods
        results.append(graph.call_method("zero_", (empty,)))
    graph.output(tuple(results))
    return graph


class _Arm(torch.autograd.Function):
    """Gives the results, uninitialised unless the arm ran, and on each device whether it did."""

    @staticmethod
    def forward(ctx: Any, joint: JointGraph, taken: Tensor, *operands: Any) -> Any:
        # Below functionalization a value never changes, whatever the graph writes later.
        functional = _functional()
        taken, *operands = functional.unwrap_tensors((taken, *operands))
        symbols = {one.node.expr: one for one in operands if _is_symbol(one)}
        ctx.joint, ctx.cond = joint, functools.partial(_cond, joint, taken, symbols)
        pairs = zip(joint.inputs, operands, strict=True)
        with _below_functionalization():
            flat = {n: _flat(n, one, symbols) for n, one in pairs if torch.is_tensor(one)}
            made = [n for n in dict.fromkeys([*joint.saved, *joint.results]) if n not in flat]
            found, flags = ctx.cond(flat, made, False)
            flat |= found
            results = [_shaped(node, flat[node], symbols) for node in joint.results]
        ctx.symbols, ctx.saved = symbols, {node: flat[node] for node in joint.saved}
        outputs = functional.wrap_tensors((*results, *flags))
        tracked = joint.tracked_results
        ctx.mark_non_differentiable(*(t for at, t in enumerate(outputs) if at not in tracked))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("an arm under a conditional has no second derivative in the graph")
        functional, joint, symbols = _functional(), ctx.joint, ctx.symbols
        tangents = functional.unwrap_tensors(tuple(gradients[at] for at in joint.tracked_results))
        pairs = zip(joint.tangents, tangents, strict=True)
        with _below_functionalization():
            given = ctx.saved | {node: _flat(node, one, symbols) for node, one in pairs}
            flat, _ = ctx.cond(given, list(dict.fromkeys(joint.gradients.values())), True)
            found = {at: _shaped(n, flat[n], symbols) for at, n in joint.gradients.items()}
        return None, None, *functional.wrap_tensors(tuple(map(found.get, range(len(joint.inputs)))))


_apply_arm: Any = _Arm.apply


def _cond(
    joint: JointGraph,
    taken: Tensor,
    symbols: Symbols,
    given: dict[Node, Tensor],
    wanted: list[Node],
    is_backward: bool,
) -> tuple[dict[Node, Tensor], list[Tensor]]:
    """The values of `wanted`, and the flags. An arm that is not taken gives zero gradients."""
    make, effects = (torch.zeros, []) if is_backward else (torch.empty, joint.effects)
    devices = dict.fromkeys(value_of(node).device for node in joint.results)

    def then(own: Symbols, tensors: Sequence[Tensor]) -> list[Tensor]:
        values = {node: _shaped(node, one, own) for node, one in zip(given, tensors, strict=True)}
        found = zip(wanted, joint.run(values, [*wanted, *effects], own), strict=False)
        return [_flat(node, one, own) for node, one in found]

    def otherwise(own: Symbols, _: Sequence[Tensor]) -> list[Tensor]:
        return [
            make(math.prod(_stored_sizes(like, own)), dtype=like.dtype, device=like.device)
            for like in map(value_of, wanted)
        ]

    def branch(run: Callable[..., list[Tensor]], *operands: Any) -> tuple[Tensor, ...]:
        found = run(dict(zip(symbols, operands, strict=False)), operands[len(symbols) :])
        return *found, *(torch.full((), run is then, device=device) for device in devices)

    operands = *symbols.values(), *given.values()
    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    if is_backward not in joint.branches:
        joint.branches[is_backward] = [
            reenter_make_fx(functools.partial(branch, run))(*operands) for run in (then, otherwise)
        ]
        for graph in joint.branches[is_backward]:
            tracer.root.register_module(tracer.get_fresh_qualname("branch"), graph)
    # torch's own `cond` would make new subgraphs, and Inductor would compile each layer anew.
    args = tree_map(tracer.unwrap_proxy, (taken, *joint.branches[is_backward], operands))
    call = tracer.create_proxy("call_function", nodes.COND, args, {})
    with disable_proxy_modes_tracing():
        examples = branch(otherwise, *operands)
    found = track_tensor_tree(examples, call, constant=None, tracer=tracer)
    return dict(zip(wanted, found, strict=False)), list(found[len(wanted) :])


def _flat(node: Node, tensor: Tensor, symbols: Symbols) -> Tensor:
    """Tensors go in and out of a `cond` in one dimension, and with memory of their own.

    It fails on many strides once sizes are symbols, and Inductor does not keep its operands'.
    Inductor does drop the copy wherever that is not needed.
    """
    like = value_of(node)
    for dim in _expanded(like):
        tensor = tensor.narrow(dim, 0, 1)
    ordered = tensor.permute(_order_in_memory(like)).clone(memory_format=torch.contiguous_format)
    return ordered.view(math.prod(_stored_sizes(like, symbols)))


def _shaped(node: Node, flat: Tensor, symbols: Symbols) -> Tensor:
    like = value_of(node)
    order, sizes = _order_in_memory(like), _stored_sizes(like, symbols)
    stored = flat.view([sizes[dim] for dim in order]).permute([*map(order.index, sorted(order))])
    return stored.expand(_sizes(like.shape, symbols)) if _expanded(like) else stored


def _order_in_memory(like: Tensor) -> list[int]:
    return sorted(range(like.dim()), key=lambda dim: -nodes.likely_size(like.stride()[dim]))


def _expanded(like: Tensor) -> list[int]:
    steps = enumerate(zip(like.shape, like.stride(), strict=True))
    return [
        dim
        for dim, (size, step) in steps
        if type(step) is int and not step and nodes.likely_size(size) > 1
    ]


def _stored_sizes(like: Tensor, symbols: Symbols) -> list[Any]:
    expanded = _expanded(like)
    return _sizes([1 if dim in expanded else n for dim, n in enumerate(like.shape)], symbols)


@contextlib.contextmanager
def _below_functionalization() -> Iterator[None]:
    """The joint graph has autocast's casts already."""
    with disable_functional_mode(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def _sizes(sizes: Sequence[Any], symbols: Symbols) -> list[Any]:
    return [joint_graphs.evaluated(size, symbols) for size in sizes]


def _functional() -> Any:
    return PythonFunctionalizeAPI(_detect_infra_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL))


def _is_symbol(value: object) -> bool:
    return isinstance(value, torch.SymInt) and bool(value.node.expr.is_symbol)
