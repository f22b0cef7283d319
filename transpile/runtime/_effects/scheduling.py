"""Moves guards and messages as late as they can go, so that their conditions are read together.

Most end up after the graph, which leaves it one CUDA graph. The work in between goes on after a
guard has failed, so it is made harmless. Where it cannot be, the effects so far run ahead of it.
"""

from __future__ import annotations

import functools
import logging
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._devices import syncs
from transpile.runtime._effects import markers, speculation
from transpile.runtime._effects.markers import Effect
from transpile.runtime._graph import original_graphs, random_ops
from transpile.runtime._graph.saved_state import State
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import autograd, nodes, terms
from transpile.runtime._private.terms import Term
from transpile.runtime._private.trace import Trace

MOST_KEPT_BYTES = 1 << 26
"""Of the tensors that messages show. They stay alive until the messages are written."""
MOST_SAVED_ELEMENTS = 1 << 20
"""Of the inputs that are written after a guard. They are copied first, on every call."""
_CPU_FACTOR = 64
_logger = logging.getLogger("transpile.effects")


@dataclass
class Scheduled:
    effect: Effect
    when: Node | None
    tensors: list[Node]
    sizes: list[Node]
    numbers: list[Node]
    written: frozenset[Node]
    """The inputs that were written before it."""
    has_drawn: bool
    copies: dict[Node, Node]
    """By input: its contents at this effect, if it is written before the batch runs."""


@dataclass
class Batch:
    effects: list[Scheduled] = field(default_factory=list)
    before: Node | None = None
    """The node that it must run ahead of. None if it runs after the graph."""
    written: frozenset[Node] = frozenset()
    """The inputs that have been written by then."""
    kept_bytes: int = 0
    saved_elements: int = 0
    raising: list[Scheduled] = field(default_factory=list)
    """The effects that may raise, after which no write or draw may show."""

    @property
    def rolled_back_to(self) -> list[Scheduled]:
        """Those whose own state is restored. After the others, that of the graph's start is."""
        return [one for one in self.raising if not one.effect.falls_back]


class Schedule(NamedTuple):
    leading: list[Scheduled]
    """Messages that need nothing from the graph. Written first, they show even if it fails."""
    batches: list[Batch]


def of(trace: Trace, module: GraphModule, written: list[Node], state: State) -> Schedule:
    """Takes the effects' own nodes out of the graph. `written` has the inputs that it writes."""
    if effects := _without_lone_assertions(trace):
        return _Scheduler(trace, module, written, state).run(effects)
    return Schedule([], [])


def _without_lone_assertions(trace: Trace) -> dict[Node, Effect]:
    """A plain `assert` stays torch's own, if nothing else needs a host-device sync."""
    effects, is_eager = dict(markers.of(trace)), original_graphs.of(trace).is_eager
    conditions = {node: node.args[0] for node in effects if isinstance(node.args[0], Node)}
    waiting = {node: when for node, when in conditions.items() if syncs.is_on_accelerator(when)}
    assertions = [node for node in waiting if effects[node].assertion is not None]
    for node in filter(is_eager, assertions):
        syncs.note_read(trace, waiting[node])
    if len(assertions) < len(waiting) or any(map(is_eager, assertions)):
        return effects
    for node in assertions:
        with node.graph.inserting_before(node):
            holds = ~terms.of(waiting[node])
            node.graph.call_function(nodes.ASSERT_ASYNC, (holds.node, effects.pop(node).assertion))
        node.graph.erase_node(node)
    return effects


class _Scheduler:
    def __init__(
        self, trace: Trace, module: GraphModule, written: list[Node], state: State
    ) -> None:
        self._module, self._inputs = module, written
        self._memory = audit.storages_of(written)
        self._can_repeat = state.obstacle is None
        self._keeps_stream = random_ops.keep_eager_stream(trace, module)
        self._done = Schedule([], [])
        self._open = Batch()
        self._passed: dict[torch.device, Term] = {}
        """By device, whether no guard of the open batch has failed."""
        self._written: frozenset[Node] = frozenset()
        self._has_drawn = False
        self._unchecked: list[Node] | None = []
        """The nodes that a leading message would overtake. None once no message can lead."""

    def run(self, effects: dict[Node, Effect]) -> Schedule:
        graph = self._module.graph
        for node in list(filter(nodes.is_call, graph.nodes)):
            if node in effects:
                self._add(node, effects[node])
            else:
                self._pass(node)
        if self._open.kept_bytes > MOST_KEPT_BYTES or autograd.may_be_recomputed():
            # `checkpoint` ends a repeated call as soon as the graph has saved its tensors.
            self._close(graph.output_node())
        self._close(None)
        return self._done

    def _close(self, before: Node | None) -> None:
        if self._open.effects:
            self._open.before, self._open.written = before, self._written
            self._done.batches.append(self._open)
        self._open, self._passed = Batch(), {}

    def _add(self, marker: Node, effect: Effect) -> None:
        when, _, operands, sizes, _ = cast(Any, marker.args)
        end = len(operands) - effect.number_count
        start = end - len(effect.written)
        with marker.graph.inserting_before(marker):
            tensors = list(map(self._kept, operands[:start]))
            pairs = zip(effect.written, operands[start:end], strict=True)
            copies = {one: _copy_of(now) for one, now in pairs if not input_of(now)}
            if when and not effect.is_message:
                passed, device = ~terms.of(when), nodes.example(when).device
                earlier = self._passed.get(device)
                self._passed[device] = passed if earlier is None else earlier & passed
        marker.graph.erase_node(marker)
        state = self._written.union(copies), self._has_drawn, copies
        scheduled = Scheduled(effect, when, tensors, sizes, operands[end:], *state)
        if not (when or operands) and self._can_lead(sizes):
            self._done.leading.append(scheduled)
            return
        self._unchecked = None
        self._open.effects.append(scheduled)
        self._open.raising += [scheduled] * effect.may_raise

    def _can_lead(self, sizes: list[Node]) -> bool:
        earlier, self._unchecked = self._unchecked, []
        return (
            earlier is not None
            and not (self._written or self._has_drawn)
            and all(size.op == "placeholder" for size in sizes)
            and not any(speculation.may_raise(self._module, node) for node in earlier)
        )

    def _kept(self, tensor: Node) -> Node:
        if input_of(tensor) and not audit.storages_of([tensor]) & self._memory:
            return tensor
        self._open.kept_bytes += _size_of(tensor) * nodes.example(tensor).element_size()
        return _copy_of(tensor)

    def _pass(self, node: Node) -> None:
        targets = self._inputs_written_by(node)
        draws = any(map(random_ops.may_draw, [node, *nodes.inside(self._module, node)]))
        is_harmless = not self._passed or speculation.is_harmless(self._module, node)
        if obstacle := (
            self._obstacle_to_waiting(node)
            or self._obstacle_to_rollback(node, targets, draws)
            or (not is_harmless and self._obstacle_to_running(node))
        ):
            _logger.info("guards and messages run ahead of `%s`: %s", nodes.name_of(node), obstacle)
            self._close(node)
        else:
            with node.graph.inserting_before(node):
                self._save(self._unsaved(targets))
                if not is_harmless:
                    speculation.make_harmless(node, self._all_passed())
        self._written |= targets
        self._has_drawn |= draws
        if self._unchecked is not None:
            self._unchecked.append(node)

    def _inputs_written_by(self, node: Node) -> frozenset[Node]:
        used = self._memory and self._memory & audit.storages_of(node.all_input_nodes)
        used = used and used & mutations.of_operands(node)
        return frozenset(one for one in self._inputs if used and audit.storages_of([one]) & used)

    def _obstacle_to_waiting(self, node: Node) -> str | None:
        if self._open.kept_bytes > MOST_KEPT_BYTES:
            return "they would keep too much memory alive"
        has_messages = any(one.effect.is_message for one in self._open.effects)
        if has_messages and not self._can_repeat and speculation.may_raise(self._module, node):
            return "a message would be lost if it raised"
        return None

    def _obstacle_to_rollback(
        self, node: Node, targets: frozenset[Node], draws: bool
    ) -> str | None:
        if not self._open.raising:
            return None
        if draws and self._keeps_stream and any(e.has_drawn for e in self._open.rolled_back_to):
            return "its random numbers could not be rolled back"
        if targets and not speculation.writes_values_only(node):
            return "its write could not be rolled back"
        more = sum(map(_cost_of_saving, self._unsaved(targets)))
        if self._open.saved_elements + more > MOST_SAVED_ELEMENTS:
            return "it writes to more memory than is worth saving on every call"
        return None

    def _obstacle_to_running(self, node: Node) -> str | None:
        if not speculation.has_remedy(node):
            return "it may fail on what a guard rejects"
        operands = nodes.tensors_of(node.all_input_nodes)
        if any(t.is_cpu for t in operands) and any(at.type != "cpu" for at in self._passed):
            return "it runs on the CPU, and needs to know that the guards have passed"
        return None

    def _unsaved(self, targets: frozenset[Node]) -> list[Node]:
        raising = self._open.rolled_back_to
        return sorted(one for one in targets if any(one not in each.copies for each in raising))

    def _save(self, targets: list[Node]) -> None:
        for target in targets:
            self._open.saved_elements += _cost_of_saving(target)
            copy = _copy_of(terms.of(target).detach().node)
            for earlier in self._open.effects:
                earlier.copies.setdefault(target, copy)

    def _all_passed(self) -> Node:
        device = max(self._passed, key=lambda one: one.type != "cpu")
        parts = (one if at == device else one.to(device) for at, one in self._passed.items())
        return functools.reduce(operator.and_, parts).node  # type: ignore[no-any-return]


def input_of(tensor: Node) -> Node | None:
    """The graph's input that `tensor` is, if need be detached."""
    source = tensor.all_input_nodes[0] if tensor.target == "detach" else tensor
    return source if source.op == "placeholder" else None


def _copy_of(tensor: Node) -> Node:
    return nodes.add(tensor.graph, torch.clone, tensor)


def _cost_of_saving(target: Node) -> int:
    """On the CPU a copy costs more, and a check inside the graph needs no sync."""
    return _size_of(target) * (1 if syncs.is_on_accelerator(target) else _CPU_FACTOR)


def _size_of(node: Node) -> int:
    return nodes.likely_size(nodes.example(node).numel())
