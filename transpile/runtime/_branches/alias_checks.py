"""Alias checks: finds where a graph could tell the copy that `torch.where` makes from its source.

Most of the evidence lies after the site, so the checks run when the graph is complete.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from transpile.runtime._branches.merging import Merger, Selection
from transpile.runtime._effects import exporting
from transpile.runtime._graph import aliasing
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import breaks, nodes, surroundings, values
from transpile.runtime._private.arms import Arm
from transpile.runtime._private.frames import Place
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import FrameRefusal, LastingRefusal, Refusal


def watch(trace: Trace, merger: Merger, then: Arm, otherwise: Arm) -> None:
    selects = [selection.node for selection in merger.selections]
    for position, arm in enumerate((then, otherwise), start=1):
        sources: list[Node] = [select.args[position] for select in selects]  # type: ignore[misc]
        outer = audit.storages_of([*audit.inputs_of(arm.nodes), *set(sources) - set(arm.nodes)])
        holders = collections.Counter(nodes.storage(nodes.example(source)) for source in sources)
        for selection, source in zip(merger.selections, sources, strict=True):
            original, copy = nodes.example(source), nodes.example(selection.node)
            is_held_twice = holders[nodes.storage(original)] > 1
            is_strided = not nodes.same_strides(original, copy)
            if is_held_twice or is_strided or nodes.storage(original) in outer:
                versions = nodes.version(original), nodes.version(copy)
                is_view = source in arm.nodes or nodes.is_view(original)
                is_seen = is_held_twice or is_strided
                place = surroundings.site(trace)
                breaks.when_complete(
                    trace, _Copy(trace, place, selection, source, versions, is_view, is_seen).check
                )


def watch_loop(trace: Trace, state: list[Value], results: list[Value]) -> None:
    """A loop that makes no iteration passes its state on, and `torch.while_loop` copies it."""
    site, pairs = breaks.site_of(trace), [
        list(map(values.node_of, side)) for side in (state, results)
    ]

    def check(_: GraphModule) -> None:
        written = mutations.written_by_any(nodes.after(max(pairs[1])))
        if written & audit.storages_of([*pairs[0], *pairs[1]]):
            reason = "the loop's result would be a copy, and it or its original is written later"
            breaks.take_back(trace, [site], Refusal(reason))

    breaks.when_complete(trace, check)


@dataclass(frozen=True)
class _Copy:
    trace: Trace
    place: Place
    selection: Selection
    source: Node
    versions: tuple[int, int]
    is_view: bool
    is_seen: bool
    """Whether a write would show even if nothing else in the graph used the original."""

    def check(self, module: GraphModule) -> None:
        select = self.selection.node
        if self.selection.is_parameter and select in surroundings.stored_tensors(self.trace):
            raise Refusal("a parameter is stored, which would not be registered as one")
        is_needed = self._original_is_needed()
        if (is_needed or self.is_seen) and self._is_written(module):
            # After a break, both arms' results would enter one graph. Dynamo checks whether two
            # inputs are one tensor, but not whether they share memory.
            refusal = FrameRefusal if self.is_view else LastingRefusal
            raise refusal("the result would be a copy, and it or its original is written later")
        if is_needed and surroundings.ends_in_break(self.trace) and _leaves_graph(select):
            raise LastingRefusal("the result would be a copy, and code after a break may write it")
        if (is_needed or self.is_seen) and surroundings.is_traced_alone(self.trace):
            exporting.watch_copy(self.trace, self.place, select, self.source, self.is_seen)

    def _original_is_needed(self) -> bool:
        """Whether the caller, or a node after the select, can reach the original's memory."""
        select = self.selection.node
        originals = nodes.ancestors([self.source], sources=aliasing.sources_of)
        for node in _sharing_memory_with(*originals):
            if not nodes.is_call(node) or any(user > select for user in node.users):
                return True
        return False

    def _is_written(self, module: GraphModule) -> bool:
        select = self.selection.node
        tensors = nodes.example(self.source), nodes.example(select)
        later = nodes.after(select)
        written = mutations.written_by_any([*later, *nodes.of_subgraphs(module, select.graph)])
        return tuple(map(nodes.version, tensors)) != self.versions or any(
            nodes.storage(tensor) in written for tensor in tensors
        )


def _sharing_memory_with(*sources: Node) -> list[Node]:
    storages = audit.storages_of(sources)
    return [node for node in sources[0].graph.nodes if storages & audit.storages_of([node])]


def _leaves_graph(select: Node) -> bool:
    return any(user.op == "output" for node in _sharing_memory_with(select) for user in node.users)
