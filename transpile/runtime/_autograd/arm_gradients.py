"""Gradient gates: keep the arm that is not taken out of every gradient.

`where` sends that arm a zero gradient, and zero times an infinite derivative is NaN. So each tensor
enters the arm through a gate, which lets gradients back only if the arm is taken.

Behind the gate the same zero goes on, into whatever produced the tensor. That is harmless where the
other arm uses the tensor too, since a real gradient then takes the same path. Otherwise the
producers are computed again inside the arm, and the gates move up to their inputs. Where that would
cost too much, the select gets conditional edges, and the graph's wrapper drops the producers'
gradients on the calls on which no arm that uses them is taken.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from transpile.runtime._autograd import conditional_edges
from transpile.runtime._graph import node_tags
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import conditional, nodes, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal

MOST_RECOMPUTED = 32
"""Beyond this many nodes, computing them twice is likely to cost more than the break."""


def gate_arms(
    arms: tuple[list[Node], list[Node]],
    taken: tuple[Node, Node],
    selects: list[Node],
    trace: Trace | None = None,
) -> bool:
    """Gates both arms of `selects`. Returns whether any producer serves only one of them."""
    results: list[list[Node]] = [[s.args[i] for s in selects] for i in (1, 2)]  # type: ignore[misc]
    # What one arm computes again no longer gets that arm's gradient, so the other must do so too.
    exclusive = _exclusive(arms[0], *results) | _exclusive(arms[1], *reversed(results))
    producers = sorted(filter(nodes.is_call, exclusive))
    obstacle = _obstacle(exclusive, taken[0])
    if trace and _leaves_to_wrapper(trace, producers, bool(obstacle)):
        exclusive = set()
        for select in selects:
            conditional_edges.mark_select(select, taken)
    elif obstacle:
        raise Refusal(obstacle)
    for side in (0, 1):
        _Gates(arms[side], taken[side], exclusive).install(selects, position=side + 1)
    return bool(producers)


def _leaves_to_wrapper(trace: Trace, producers: list[Node], has_obstacle: bool) -> bool:
    is_in_loop, earlier = _is_in_loop(trace), trace.shared("producers", set[Node])
    is_repeated = is_in_loop and not earlier.isdisjoint(producers)
    earlier.update(n for n in producers if not all(map(nodes.is_view, nodes.tensors_of([n]))))
    # Deciding ahead spares an untaken arm's producers their backward, but a loop has many outcomes.
    is_better_ahead = trace.has_prologue and not is_in_loop
    is_wanted = (has_obstacle or is_repeated) and not is_better_ahead
    return is_wanted and _can_be_dropped(trace, producers)


def _is_in_loop(trace: Trace) -> bool:
    pending = (values.type_of(value) for frame in trace.frames() for value in frame.stack)
    return any(hasattr(kind, "__next__") for kind in pending)


def _can_be_dropped(trace: Trace, producers: list[Node]) -> bool:
    """That takes the graph's wrapper. What cannot be seen may be a hook, which would get zeros."""
    if surroundings.is_exporting(trace) or surroundings.is_in_transform(trace):
        return False
    seen = {node: audit.calls_of(node) for node in producers if not _is_checkpoint(node)}
    return not any(
        calls is None or audit.has_sparse_gradient(node, calls) for node, calls in seen.items()
    )


def _is_checkpoint(node: Node) -> bool:
    """Or a result of one. Dynamo allows no hook in there."""
    return any(map(conditional.is_checkpoint, (node, *node.all_input_nodes)))


def gate_inputs(
    arms: tuple[list[Node], list[Node]], taken: tuple[Node, Node], selects: list[Node]
) -> None:
    """Like `gate_arms`, but lets the zero gradient reach the producers."""
    for side in (0, 1):
        _Gates(arms[side], taken[side], set()).install(selects, position=side + 1)


def gradient_sources(node: Node) -> list[Node]:
    if node.target is torch.autograd.grad:  # Its `inputs` only say where to stop.
        return [one for one in node.all_input_nodes if one not in nodes.leaves(node.args[1])]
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


def _certain_sources(node: Node) -> list[Node]:
    return [] if conditional_edges.conditions_of(node) else gradient_sources(node)


def _has_separate_paths(node: Node) -> bool:
    """As `broadcast_tensors` does: each result may lead back to one input only."""
    is_tuple = not torch.is_tensor(nodes.example(node))
    return is_tuple and sum(map(nodes.needs_gradient, node.all_input_nodes)) > 1


def _exclusive(arm: list[Node], ours: list[Node], theirs: list[Node]) -> set[Node]:
    """The nodes before the branch that, for some result, only this arm sends a gradient to."""
    found: set[Node] = set()
    sources = _with_writes(arm)
    for mine, other in zip(ours, theirs, strict=True):
        shared = ancestors([other], _has_separate_paths, _certain_sources)
        # A tuple cannot be gated, so it is computed again whenever one of its items is.
        gateable = {node for node in shared if torch.is_tensor(nodes.example(node))}
        found |= ancestors([mine], gateable.__contains__, sources)
    return found.difference(arm)


class _Gates:
    def __init__(self, arm: list[Node], taken: Node, exclusive: set[Node]) -> None:
        self._arm, self._taken, self._exclusive = arm, taken, exclusive
        self._graph = taken.graph
        self._gated: dict[Node, Node] = {}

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


def _obstacle(exclusive: set[Node], taken: Node) -> str | None:
    """Why these nodes cannot be computed again inside an arm."""
    producers = sorted(filter(nodes.is_call, exclusive))
    if any(not nodes.example(node).is_leaf for node in exclusive.difference(producers)):
        return (
            "only one arm uses a tensor that was computed before this graph, "
            "and a zero gradient could turn into NaN there"
        )
    if len(producers) > MOST_RECOMPUTED:
        return "only one arm sends gradients to a long computation before the branch"
    since = [node for node in taken.graph.nodes if producers and producers[0] < node < taken]
    if any(node.target in nodes.AUTOCAST_SWITCHES for node in since):
        return "only one arm sends gradients to code under another autocast"
    overwritten = mutations.written_by_any(since)
    for node in (node for node in reversed(producers) if not _is_repeatable(node, overwritten)):
        return (
            f"only one arm sends gradients to `{nodes.name_of(node)}` before the branch, "
            "which cannot be computed again inside that arm"
        )
    return None


def _is_repeatable(node: Node, overwritten: set[object]) -> bool:
    calls, value = audit.calls_of(node), nodes.example(node)
    return not (
        calls is None
        or conditional_edges.conditions_of(node)
        or any(call.written or call.namespace not in {"aten", "prim"} for call in calls)
        or any(map(audit.is_random, calls))
        or audit.has_sparse_gradient(node, calls)
        or any(map(free_unbacked_symbols, nodes.tensors_in(value)))
        or any(map(nodes.version, nodes.tensors_in(value)))
        or overwritten & audit.storages_of([node, *node.all_input_nodes])
        or not any(map(nodes.needs_gradient, node.all_input_nodes))
    )
