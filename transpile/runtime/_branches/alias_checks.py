"""Alias checks: finds where a graph could tell the copy that `torch.where` makes from its source.

Most of the evidence lies after the site, so the checks run when the graph is complete.
"""

from __future__ import annotations

import collections
import functools

from torch.fx import GraphModule, Node

from transpile.runtime._effects import exporting
from transpile.runtime._graph import aliasing
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import breaks, nodes, surroundings, values
from transpile.runtime._private.arms import Arm
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import FrameRefusal, LastingRefusal, Refusal


def watch(trace: Trace, selects: dict[Node, bool], arms: tuple[Arm, Arm]) -> None:
    """`selects` says of each whether it may give a parameter."""
    for position, arm in enumerate(arms, start=1):
        sources: list[Node] = [select.args[position] for select in selects]  # type: ignore[misc]
        outer = audit.storages_of([*audit.inputs_of(arm.nodes), *set(sources) - set(arm.nodes)])
        holders = collections.Counter(nodes.storage(nodes.example(source)) for source in sources)
        for (select, is_parameter), source in zip(selects.items(), sources, strict=True):
            original, copy = nodes.example(source), nodes.example(select)
            is_seen = not nodes.same_strides(original, copy) or holders[nodes.storage(original)] > 1
            if is_seen or nodes.storage(original) in outer:
                is_view = source in arm.nodes or nodes.is_view(original)
                _watch_copy(trace, select, source, is_parameter, is_view, is_seen)


def _watch_copy(
    trace: Trace, select: Node, source: Node, is_parameter: bool, is_view: bool, is_seen: bool
) -> None:
    """`is_seen` says that a write would show even if nothing else used the original."""
    place, tensors = surroundings.site(trace), nodes.tensors_of([source, select])
    versions = list(map(nodes.version, tensors))

    def is_written(module: GraphModule) -> bool:
        later = [*nodes.after(select), *nodes.of_subgraphs(module, select.graph)]
        written = nodes.storages_in(tensors) & mutations.written_by_any(later)
        return bool(written) or list(map(nodes.version, tensors)) != versions

    def check(module: GraphModule) -> None:
        if is_parameter and select in surroundings.stored_tensors(trace):
            raise Refusal("a parameter is stored, which would not be registered as one")
        # It looks through the whole graph, and most sites need not ask.
        is_needed = functools.cache(functools.partial(_is_needed_after, source, select))
        if is_written(module) and (is_seen or is_needed()):
            # After a break, both arms' results would enter one graph. Dynamo checks whether two
            # inputs are one tensor, but not whether they share memory.
            refusal = FrameRefusal if is_view else LastingRefusal
            raise refusal("the result would be a copy, and it or its original is written later")
        if surroundings.ends_in_break(trace) and is_needed() and _leaves_graph(select):
            raise LastingRefusal("the result would be a copy, and code after a break may write it")
        if surroundings.is_traced_alone(trace) and (is_seen or is_needed()):
            exporting.watch_copy(trace, place, select, source, is_seen)

    breaks.when_complete(trace, check)


def watch_loop(trace: Trace, state: list[Value], results: list[Value]) -> None:
    """A loop that makes no iteration passes its state on, and `torch.while_loop` copies it."""
    site, selects = breaks.site_of(trace), list(map(values.node_of, results))
    originals = list(map(values.node_of, state))

    def check(_: GraphModule) -> None:
        written = mutations.written_by_any(nodes.after(max(selects)))
        if written & audit.storages_of([*originals, *selects]):
            reason = "the loop's result would be a copy, and it or its original is written later"
            breaks.take_back(trace, [site], Refusal(reason))

    breaks.when_complete(trace, check)


def _is_needed_after(source: Node, select: Node) -> bool:
    """Whether the caller, or a node after `select`, can reach the memory of `source`."""
    holders = _sharing_memory_with(*nodes.ancestors([source], sources=aliasing.sources_of))
    return any(not nodes.is_call(n) or any(user > select for user in n.users) for n in holders)


def _sharing_memory_with(*sources: Node) -> list[Node]:
    storages = audit.storages_of(sources)
    return [node for node in sources[0].graph.nodes if storages & audit.storages_of([node])]


def _leaves_graph(select: Node) -> bool:
    return any(user.op == "output" for node in _sharing_memory_with(select) for user in node.users)
