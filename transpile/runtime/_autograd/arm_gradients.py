"""Gradient gates: keep the arm that is not taken out of every gradient.

`where` sends that arm a zero gradient, and zero times an infinite derivative is NaN. So each tensor
enters the arm through a gate, which lets gradients back only if the arm is taken.

Behind the gate the same zero goes on, into whatever produced the tensor. That is harmless where the
other arm uses the tensor too, since a real gradient then takes the same path. Otherwise the
producers are computed again inside the arm, and the gates move up to their inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from transpile.runtime._graph import node_tags
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import nodes
from transpile.runtime._refusal import Refusal

MOST_RECOMPUTED = 32
"""Beyond this many nodes, computing them twice is likely to cost more than the break."""


def gate_arms(
    arms: tuple[list[Node], list[Node]], taken: tuple[Node, Node], selects: list[Node]
) -> bool:
    """Gates both arms of `selects`. Returns whether any producer was computed again."""
    results: list[list[Node]] = [[s.args[i] for s in selects] for i in (1, 2)]  # type: ignore[misc]
    # What one arm computes again no longer gets that arm's gradient, so the other must do so too.
    exclusive = _exclusive(arms[0], *results) | _exclusive(arms[1], *reversed(results))
    for side in (0, 1):
        _Gates(arms[side], taken[side], exclusive).install(selects, position=side + 1)
    return any(map(nodes.is_call, exclusive))


def gate_inputs(
    arms: tuple[list[Node], list[Node]], taken: tuple[Node, Node], selects: list[Node]
) -> None:
    """Like `gate_arms`, but lets the zero gradient reach the producers."""
    for side in (0, 1):
        _Gates(arms[side], taken[side], set()).install(selects, position=side + 1)


def gradient_sources(node: Node) -> list[Node]:
    return audit.differentiable_inputs(node, nodes.name_of(node))


def ancestors(
    starts: Iterable[Node],
    stop: Callable[[Node], bool] = lambda _: False,
    sources: Callable[[Node], list[Node]] = gradient_sources,
) -> set[Node]:
    """`starts`, and the nodes that a gradient reaches from them, short of any to `stop` at."""
    return nodes.ancestors(
        starts, lambda node: not nodes.needs_gradient(node) or stop(node), sources
    )


def _with_writes(arm: list[Node]) -> Callable[[Node], list[Node]]:
    """A write in place makes a path that the graph's edges do not show."""
    writers: dict[object, list[Node]] = {}
    for node in arm:
        for storage in mutations.written_by_any([node]):
            writers.setdefault(storage, []).extend(node.all_input_nodes)
    inside = set(arm)

    def sources(node: Node) -> list[Node]:
        storages = audit.storages_of([node]) if node in inside else ()
        return gradient_sources(node) + [
            n for storage in storages for n in writers.get(storage, ())
        ]

    return sources


def _has_separate_paths(node: Node) -> bool:
    """As `broadcast_tensors` does: each result may lead back to one input only."""
    is_tuple = not torch.is_tensor(nodes.example(node))
    return is_tuple and sum(map(nodes.needs_gradient, node.all_input_nodes)) > 1


def _exclusive(arm: list[Node], ours: list[Node], theirs: list[Node]) -> set[Node]:
    """The nodes before the branch that, for some result, only this arm sends a gradient to."""
    found: set[Node] = set()
    sources = _with_writes(arm)
    for mine, other in zip(ours, theirs, strict=True):
        shared = ancestors([other], stop=_has_separate_paths)
        # A tuple cannot be gated, so it is computed again whenever one of its items is.
        gateable = {node for node in shared if torch.is_tensor(nodes.example(node))}
        found |= ancestors([mine], gateable.__contains__, sources)
    return found.difference(arm)


class _Gates:
    def __init__(self, arm: list[Node], taken: Node, exclusive: set[Node]) -> None:
        self._arm, self._taken, self._exclusive = arm, taken, exclusive
        self._graph = taken.graph
        self._gated: dict[Node, Node] = {}
        self._overwritten: set[object] = set()
        self._check_recomputation()

    def install(self, selects: list[Node], position: int) -> None:
        inside = set(self._arm)
        with self._graph.inserting_before((self._arm or selects)[0]):
            for node in self._arm:
                for source in node.all_input_nodes:
                    if source not in inside:
                        node.replace_input_with(source, self._enter(source))
            for select in selects:
                result = select.args[position]
                if isinstance(result, Node) and result in self._exclusive and nodes.is_call(result):
                    select.update_arg(position, self._enter(result))

    def _enter(self, source: Node) -> Node:
        """What the arm uses in place of `source`."""
        if not nodes.needs_gradient(source):
            return source
        if source not in self._gated:
            if source in self._exclusive and nodes.is_call(source):
                self._gated[source] = self._recompute(source)
            else:
                self._gated[source] = self._gate(source)
        return self._gated[source]

    def _recompute(self, node: Node) -> Node:
        self._check_repeatable(node)
        return node_tags.mark_as_recomputed(self._graph.node_copy(node, self._enter), node)

    def _gate(self, source: Node) -> Node:
        tensor, taken = nodes.example(source), self._taken
        if tensor.layout != torch.strided:
            raise Refusal("an arm sends gradients to a sparse tensor")
        if nodes.example(taken).device != tensor.device:
            taken = nodes.add(self._graph, torch.Tensor.to, taken, tensor.device)
        detached = nodes.add(self._graph, torch.detach, source)
        return node_tags.mark_as_copy(
            nodes.add(self._graph, torch.where, taken, source, detached), 1
        )

    def _check_recomputation(self) -> None:
        producers = [node for node in self._exclusive if nodes.is_call(node)]
        if any(not nodes.example(node).is_leaf for node in self._exclusive.difference(producers)):
            raise Refusal(
                "only one arm uses a tensor that was computed before this graph, "
                "and a zero gradient could turn into NaN there"
            )
        if len(producers) > MOST_RECOMPUTED:
            raise Refusal("only one arm sends gradients to a long computation before the branch")
        if producers:
            first = min(producers)
            since = [node for node in self._graph.nodes if first < node < self._taken]
            self._overwritten = mutations.written_by_any(since)
            if any(node.target in nodes.AUTOCAST_SWITCHES for node in since):
                raise Refusal("only one arm sends gradients to code under another autocast")

    def _check_repeatable(self, node: Node) -> None:
        calls, value = audit.calls_of(node), nodes.example(node)
        if (
            calls is None
            or any(call.written or call.namespace not in {"aten", "prim"} for call in calls)
            or any(map(audit.is_random, calls))
            or audit.has_sparse_gradient(node, calls)
            or any(map(free_unbacked_symbols, nodes.tensors_in(value)))
            or any(map(nodes.version, nodes.tensors_in(value)))
            or self._overwritten & audit.storages_of([node, *node.all_input_nodes])
            or not any(map(nodes.needs_gradient, node.all_input_nodes))
        ):
            raise Refusal(
                f"only one arm sends gradients to `{nodes.name_of(node)}` before the branch, "
                "which cannot be computed again inside that arm"
            )
