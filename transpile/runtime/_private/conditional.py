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
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import (
    PythonFunctionalizeAPI,
    disable_functional_mode,
)
from torch.fx import Graph, GraphModule, Interpreter, Node, Proxy
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._python_dispatch import _detect_infra_mode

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
        joint = JointGraph(Interpreter(arm).run, operands)
        # Inductor keeps tagged operators in order, but does not look for draws inside a `cond`.
        taken = IN_ORDER(taken) if draws else taken
        was_taken, *results = _Arm.apply(joint, taken, *operands)
        was_taken = IN_ORDER(was_taken) if draws else was_taken
        return tuple(torch.where(was_taken, one, one.new_zeros(())) for one in results)


RUN_IF = _RunIf(f"{NAMESPACE}_run_if")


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
        kind = {"dtype": like.dtype, "device": like.device}
        results.append(
            graph.call_method("zero_", (graph.call_function(torch.empty_strided, layout, kind),))
        )
    graph.output(tuple(results))
    return graph


class _Arm(torch.autograd.Function):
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
            was_taken, found = ctx.cond(flat, made, torch.empty)
            flat |= found
            results = [_shaped(node, flat[node], symbols) for node in joint.results]
        ctx.symbols, ctx.saved = symbols, {node: flat[node] for node in joint.saved}
        outputs = functional.wrap_tensors((was_taken, *results))
        tracked = [at + 1 for at in joint.tracked_results]
        ctx.mark_non_differentiable(*(t for at, t in enumerate(outputs) if at not in tracked))
        return outputs

    @staticmethod
    def backward(ctx: Any, _: object, *gradients: Tensor) -> Any:
        functional, joint, symbols = _functional(), ctx.joint, ctx.symbols
        tangents = functional.unwrap_tensors(tuple(gradients[at] for at in joint.tracked_results))
        pairs = zip(joint.tangents, tangents, strict=True)
        with _below_functionalization():
            given = ctx.saved | {node: _flat(node, one, symbols) for node, one in pairs}
            _, flat = ctx.cond(given, list(dict.fromkeys(joint.gradients.values())), torch.zeros)
            found = {at: _shaped(n, flat[n], symbols) for at, n in joint.gradients.items()}
        return None, None, *functional.wrap_tensors(tuple(map(found.get, range(len(joint.inputs)))))


def _cond(
    joint: JointGraph,
    taken: Tensor,
    symbols: Symbols,
    given: dict[Node, Tensor],
    wanted: list[Node],
    make: Callable[..., Tensor],
) -> tuple[Tensor, dict[Node, Tensor]]:
    """Whether the arm ran, and the values of `wanted`. If it did not, `make` gave them."""

    def then(own: Symbols, tensors: Sequence[Tensor]) -> list[Tensor]:
        values = {node: _shaped(node, one, own) for node, one in zip(given, tensors, strict=True)}
        found = zip(wanted, joint.run(values, wanted, own), strict=True)
        return [_flat(node, one, own) for node, one in found]

    def otherwise(own: Symbols, _: Sequence[Tensor]) -> list[Tensor]:
        return [
            make(math.prod(_stored_sizes(like, own)), dtype=like.dtype, device=like.device)
            for like in map(value_of, wanted)
        ]

    def branch(run: Callable[..., list[Tensor]], *operands: Any) -> tuple[Tensor, ...]:
        found = run(dict(zip(symbols, operands, strict=False)), operands[len(symbols) :])
        return torch.full((), run is then, device="cpu"), *found

    branches = functools.partial(branch, then), functools.partial(branch, otherwise)
    was_taken, *found = nodes.COND(taken, *branches, (*symbols.values(), *given.values()))
    return was_taken, dict(zip(wanted, found, strict=True))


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
    return sorted(range(like.dim()), key=lambda dim: -nodes.likely_size(like.stride(dim)))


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
