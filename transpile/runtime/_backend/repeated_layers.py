"""Regional compilation: layers that are alike become calls of one subgraph.

A graph break in the loop over them let torch compile one layer for all. Inlined, each would cost
that time again. It is the last change to a graph, so every check and pass sees the flat one.
"""

from __future__ import annotations

import collections
import functools
import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from transpile.runtime._graph import original_graphs, outlining, random_ops
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import (
    backend_chain,
    backends,
    breaks,
    frame_graphs,
    nodes,
    replays,
    subgraph_aliases,
    subgraph_calls,
    subgraph_lowering,
)
from transpile.runtime._private.operators import EFFECT, FENCE, RAND
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal

_FEWEST_NODES, _FEWEST_SAVED_NODES = 16, 100
"""Below these, fusion across the layers is worth more than the compile time."""
_SWITCHES = nodes.SET_GRAD_ENABLED, *nodes.AUTOCAST_SWITCHES
_PINNED = *_SWITCHES, EFFECT, FENCE, RAND, nodes.ASSERT_ASYNC
_FAILED = "layers must be inlined"
_logger = logging.getLogger("transpile.runtime")


class _Layer(NamedTuple):
    inside: list[Node]
    results: list[Node]
    subgraph: Graph
    operands: list[Node]


def share(trace: Trace, has_eager_stream: bool) -> None:
    is_allowed = _FAILED not in frame_graphs.state(trace) and subgraph_calls.are_sound(trace)
    if is_allowed and original_graphs.of(trace).has_eager_frames:
        is_ordered = has_eager_stream or bool(backends.inductor_option(trace, "fallback_random"))
        breaks.last_of_all(trace, functools.partial(_share, trace, is_ordered))


def retry_inlined(trace: Trace, reason: str) -> None:
    """After a failure: if this graph shares a layer, traces the frame again without."""
    if trace.shared("shared layers", list[str]):
        frame_graphs.state(trace)[_FAILED] = True
        _logger.debug("the layers are inlined, since %s", reason)
        breaks.trace_afresh(trace, "a subgraph for repeated layers does not compile")


def _share(trace: Trace, are_draws_ordered: bool, module: GraphModule) -> None:
    graph, names = module.graph, trace.shared("shared layers", list[str])
    if graph.find_nodes(op="call_function", target=torch.autograd.grad):
        return  # A subgraph has no second derivative.
    written = audit.storages_of(mutations.inputs_written(graph))
    for kind, calls in _module_calls(trace, module):
        for alike in _alike(module, calls, written):
            if _may_lose_draws(alike, are_draws_ordered):
                continue
            names.append(name := f"repeated_{len(names)}")
            module.add_submodule(name, GraphModule(module, alike[0].subgraph))
            replaced: dict[Node, Node] = {}
            for layer in alike:
                with graph.inserting_before(layer.inside[-1].next):
                    operands = (replaced.get(one, one) for one in layer.operands)
                    body = graph.get_attr(name)
                    call = graph.call_function(subgraph_calls.INVOKE, (body, name, *operands))
                    replaced |= outlining.replace(call, layer.inside, layer.results)
                outlining.erase(layer.inside)
            _logger.debug("%d calls of %s are compiled once", len(alike), kind.__name__)
    module.recompile()
    if names:
        subgraph_lowering.mend(trace)
        backend_chain.compile_under(trace, subgraph_aliases.hoisted)


def _module_calls(trace: Trace, module: GraphModule) -> Iterator[tuple[type, list[list[Node]]]]:
    """By class, outermost first: the nodes of each call that torch compiles by itself."""
    done, segments = set[type](), original_graphs.of(trace)
    while True:
        order = list(filter(nodes.is_call, module.graph.nodes))
        spans: dict[type, dict[str, range]] = collections.defaultdict(dict)
        for at, node in enumerate(order):
            for key, (_, kind) in node.meta.get("nn_module_stack", {}).items():
                spans[kind][key] = range(spans[kind].get(key, [at])[0], at + 1)
        sizes = {
            kind: sum(map(len, own.values()))
            for kind, own in spans.items()
            if kind not in done and _is_worth_it(list(map(len, own.values())))
        }
        if not sizes:
            return
        done.add(kind := max(sizes, key=sizes.__getitem__))
        pairs = itertools.pairwise([range(0), *spans[kind].values()])
        apart = (order[one.start : one.stop] for last, one in pairs if last.stop <= one.start)
        yield kind, [call for call in apart if segments.is_under_eager_frame(call[0])]


def _is_worth_it(sizes: list[int]) -> bool:
    large = [size for size in sizes if size >= _FEWEST_NODES]
    return sum(large[1:]) >= _FEWEST_SAVED_NODES


def _alike(
    module: GraphModule, calls: list[list[Node]], written: set[object]
) -> list[list[_Layer]]:
    switches = [node for node in module.graph.nodes if node.target in _SWITCHES]
    groups = collections.defaultdict[object, list[_Layer]](list)
    for inside in calls:
        try:
            layer = _layer(module, inside, written)
        except Refusal as refusal:
            _logger.debug("a layer is inlined: %s", refusal)
            continue
        kinds = subgraph_calls.kinds_of(list(map(nodes.example, layer.operands)))
        modes = sum(switch < inside[0] for switch in switches)
        groups[subgraph_calls.steps_of(layer.subgraph, module), kinds, modes].append(layer)
    return [alike for alike in groups.values() if _is_worth_it([len(one.inside) for one in alike])]


def _layer(module: GraphModule, inside: list[Node], written: set[object]) -> _Layer:
    calls = [call for node in inside for call in _ordinary_calls(node)]
    written = written | nodes.storages_in([one for call in calls for one in call.written])
    members = set(inside)
    results = [node for node in inside if not members.issuperset(node.users)]
    operands = audit.inputs_of(inside)
    if any(isinstance(nodes.example(one), torch.SymFloat) for one in operands):
        raise Refusal("a subgraph would make a constant of a float that changes")
    outer = audit.storages_of(operands)
    if outer & written:
        raise Refusal("one of its inputs is written in place")
    values = list(map(nodes.example, results))
    if not (values and all(torch.is_tensor(one) and nodes.is_plain_example(one) for one in values)):
        raise Refusal("a result is not a dense tensor")
    if len(nodes.storages_in(values) - outer) < len(values):
        raise Refusal("a result is a view of an input, or of another result")
    return _Layer(inside, results, *outlining.subgraph(module, inside, results))


def _ordinary_calls(node: Node) -> list[replays.Call]:
    """Effects, conjugate views and sparse gradients do not get through a subgraph's boundary."""
    is_pinned = node.target in _PINNED or nodes.is_higher_order(node)
    calls = None if is_pinned else audit.calls_of(node)
    tensors = nodes.tensors_of([node, *node.all_input_nodes])
    if (
        calls is None
        or audit.has_sparse_gradient(node, calls)
        or any(one.is_complex() or not nodes.is_plain_example(one) for one in tensors)
        or any(call.has_effects or not call.is_built_in for call in calls)
    ):
        raise Refusal(f"`{nodes.name_of(node)}` must be in the main graph")
    return calls


def _may_lose_draws(alike: list[_Layer], are_ordered: bool) -> bool:
    """Inductor does not look for draws in a subgraph, to keep their order or to spare them CSE."""
    weights = {tuple(one for one in layer.operands if not nodes.is_call(one)) for layer in alike}
    is_at_risk = len(weights) < len(alike) or are_ordered
    return is_at_risk and any(map(random_ops.may_draw, alike[0].inside))
