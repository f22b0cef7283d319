"""Gradient reachability: which nodes and inputs each result reaches, given the arms taken.

Where that cannot be seen, a gradient is taken to get through. That may give a zero in place of
None, and never loses a gradient. A set of nodes is an int, with a bit for each node.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from transpile.runtime._autograd import arm_gradients, conditional_edges
from transpile.runtime._graph import aliasing, node_tags
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import autograd, nodes

_STOP_TRACKING = {"detach_", "requires_grad_"}


def _is_tracked_input(node: Node) -> bool:
    return not nodes.is_call(node) and nodes.came_with_gradients(node)


class Flow:
    def __init__(self, graph: Graph, is_leaf: Callable[[Node], bool] = _is_tracked_input) -> None:
        self._graph, self._is_leaf = graph, is_leaf
        self.sources: dict[Node, list[Node]] = {}
        """For each node that a gradient may reach: where it goes from there."""
        self.memory: dict[Node, Node] = {}
        """For each node, the one that made the memory that it gives."""
        self.writers: dict[Node, Node] = {}
        """For each memory that autograd sees written, the last node to do so."""
        self.written: dict[Node, list[Node]] = {}
        """For each such writer, the operands that it writes."""
        # After such a call, a fake tensor no longer shows that it had gradients.
        self._can_see = not any(nodes.name_of(node) in _STOP_TRACKING for node in graph.nodes)
        for node in graph.nodes:
            if node.op != "output":
                self._add(node)
        self.bits = {node: 1 << index for index, node in enumerate(self.sources)}

    def ends_of(self, result: Any) -> list[Node]:
        """Where the gradient of a value goes first, if it is read now."""
        if not isinstance(result, Node):
            return []
        ends = result, self.writers.get(self.memory[result])
        return [node for node in ends if node in self.sources]

    def sources_through(self, node: Node, operand: Any) -> list[Node]:
        """Those of a node's sources that are `operand`, or a write to it."""
        memory = self.memory[operand] if isinstance(operand, Node) else None
        return [
            end
            for end in self.sources[node]
            if end is operand or memory in map(self.memory.get, self.written.get(end, ()))
        ]

    def set_of(self, some: Iterable[Node]) -> int:
        return sum({self.bits.get(node, 0) for node in some})

    def mark_unreached(self, results: Iterable[Node | None]) -> None:
        """Tags the nodes that no gradient reaches: from a result, a write or `autograd.grad`."""
        calls = self._graph.find_nodes(op="call_function", target=torch.autograd.grad)
        roots = [*results, *(operand for call in calls for operand in call.all_input_nodes)]
        ends = [*self.written, *(end for root in roots for end in self.ends_of(root))]
        for node in self.sources.keys() - nodes.ancestors(ends, sources=self.sources.__getitem__):
            node_tags.mark_as_getting_no_gradient(node)

    def saving_tensors(self) -> int:
        """The nodes through which eager mode refuses a second `backward`."""
        seen, found = set[object](), []
        for node in self.sources:
            tensors = nodes.tensors_in(nodes.example(node))
            own = list(nodes.autograd_nodes(tensors, seen))
            is_ours = node_tags.is_select(node) or node_tags.original_of(node)
            if not (is_ours or node.op == "placeholder" or any(map(nodes.version, tensors))):
                found += [node] * any(map(autograd.saves_tensors, own))
        return self.set_of(found)

    def _add(self, node: Node) -> None:
        base = aliasing.base_of(node)
        self.memory[node] = self.memory[base] if base else node
        if self._is_leaf(node):
            self.sources[node] = []
        if self._is_leaf(node) or not nodes.is_call(node):
            return
        written = _written_with_gradients(node)
        operands = node.all_input_nodes if written else self._operands_with_gradients(node)
        if sources := [end for operand in operands for end in self.ends_of(operand)]:
            self.sources[node] = sources
            if written:
                self.written[node] = written
                self.writers.update((self.memory[operand], node) for operand in written)

    def _operands_with_gradients(self, node: Node) -> list[Node]:
        tensors = nodes.tensors_in(nodes.example(node))
        if nodes.name_of(node) == "detach" or not any(map(nodes.is_inexact, tensors)):
            return []
        sources = arm_gradients.gradient_sources(node)
        is_stopped = not nodes.needs_gradient(node) and any(map(nodes.needs_gradient, sources))
        # The fake results of these may lack gradients that the real ones have.
        is_hidden = nodes.is_higher_order(node) or any(
            map(nodes.is_in_function_transform, (node, *sources))
        )
        return [] if is_stopped and self._can_see and not is_hidden else sources


def _written_with_gradients(node: Node) -> list[Node]:
    changed = [
        source
        for source in node.all_input_nodes
        if any(nodes.version(t) and not t.is_leaf for t in nodes.tensors_in(nodes.example(source)))
    ]
    if not changed or audit.calls_of(node) is None:
        return changed
    written = mutations.written_by_any([node])
    return [source for source in changed if audit.storages_of([source]) & written]


class Reach:
    """What each of some results reaches. It holds no node, so it does not keep the trace alive."""

    def __init__(
        self, flow: Flow, results: Sequence[Node], watched: int, flag_of: Callable[[Node], int]
    ) -> None:
        """Whether the `watched` nodes are reached comes out exactly. Of others, some are missed."""
        self.saving = flow.saving_tensors()
        """With the selects that have such a node in both arms."""
        reach: dict[Node, int] = {}
        arms: dict[Node, list[int]] = {}
        conditions: dict[Node, Node] = {}
        for node, sources in flow.sources.items():
            own = flow.bits[node]
            if choice := _choice_of(flow, node):
                conditions[node], *sides = choice
                first, second = (union(map(reach.__getitem__, side)) for side in sides)
                reach[node] = own | (first & second)
                self.saving |= own if first & self.saving and second & self.saving else 0
                if (first ^ second) & watched:
                    arms[node], watched = [second, first], watched | own
            else:
                reach[node] = own | union(map(reach.__getitem__, sources))
        self.certain = [union(reach[end] for end in flow.ends_of(node)) for node in results]
        """For each result, what it reaches whichever arms are taken."""
        self._selects: list[tuple[int, int, list[int]]] = []
        reached = union(self.certain)
        for node in reversed(arms):
            if reached & flow.bits[node]:
                reached |= union(arms[node])
                self._selects.append((flow.bits[node], flag_of(conditions[node]), arms[node]))

    @property
    def depends_on_arms(self) -> bool:
        return bool(self._selects)

    def given(self, flags: Sequence[bool] | None) -> Iterator[int]:
        """With None, through both arms."""
        for reached in self.certain:
            for bit, flag, arms in self._selects:
                if reached & bit:
                    reached |= union(arms) if flags is None else arms[flags[flag]]
            yield reached


def _choice_of(flow: Flow, node: Node) -> tuple[Any, list[Node], list[Node]] | None:
    """A flag, and the node's sources if it is true and if it is false."""
    if condition := conditional_edges.condition_of_write(node):
        return condition, flow.sources[node], flow.sources_through(node, node.args[0])
    if not node_tags.is_select(node) or nodes.is_in_function_transform(node):
        return None
    flag, first, second = node.args
    return flag, flow.sources_through(node, first), flow.sources_through(node, second)


def union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
