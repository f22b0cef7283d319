"""Moves guards and messages as late as they can go, so that their conditions are read together.

Most end up after the graph, which leaves it one CUDA graph. The work in between goes on after a
guard has failed, so it is made harmless. Where it cannot be, the effects so far run ahead of it.
"""

from __future__ import annotations

import functools
import logging
import operator
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from transpile.runtime import (
    _audit,
    _draws,
    _effects,
    _hazards,
    _predicated,
    _repeating,
    _segments,
    _transfers,
    _writes,
)
from transpile.runtime._effects import Effect
from transpile.runtime._private import autograd, nodes, terms
from transpile.runtime._private.terms import Term
from transpile.runtime._private.trace import Trace

MOST_KEPT_BYTES = 1 << 26
"""Of the tensors that messages show. They stay alive until the messages are written."""
MOST_SAVED_ELEMENTS = 1 << 20
"""Of the inputs that are written after a guard. They are copied first, on every call."""
_logger = logging.getLogger("transpile.effects")


@dataclass
class Scheduled:
    effect: Effect
    place: Node
    """Its marker, which has left the graph but still compares with the nodes there."""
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

    @property
    def guards(self) -> list[Scheduled]:
        return [one for one in self.effects if not one.effect.is_message]


def batches(trace: Trace, module: torch.fx.GraphModule, written: list[Node]) -> list[Batch]:
    """Takes the effects' own nodes out of the graph. `written` has the inputs that it writes."""
    if not _effects.of(trace):
        return []
    effects = _without_lone_assertions(trace)
    return _Scheduler(trace, module, written).run(effects) if effects else []


def _without_lone_assertions(trace: Trace) -> dict[Node, Effect]:
    """A plain `assert` stays torch's own, if nothing else has the graph wait for the device."""
    effects, segments = dict(_effects.of(trace)), _segments.of(trace)
    waiting = [n for n in effects if n.args[0] and _transfers.is_on_accelerator(n.args[0])]  # type: ignore[arg-type]
    for node in filter(segments.is_eager, waiting):
        if effects[node].assertion is not None:
            _transfers.note_read(trace, node.all_input_nodes[0])
    if any(effects[node].assertion is None or segments.is_eager(node) for node in waiting):
        return effects
    for node in waiting:
        with node.graph.inserting_before(node):
            holds = ~terms.of(node.all_input_nodes[0])
            node.graph.call_function(nodes.ASSERT_ASYNC, (holds.node, effects.pop(node).assertion))
        node.graph.erase_node(node)
    return effects


class _Scheduler:
    def __init__(self, trace: Trace, module: torch.fx.GraphModule, written: list[Node]) -> None:
        self._module, self._inputs = module, written
        self._memory = _audit.storages_of(written)
        self._can_repeat = _repeating.State(trace, module, written).obstacle is None
        self._keeps_stream = _draws.keep_eager_stream(trace, module)
        self._done: list[Batch] = []
        self._open = Batch()
        self._written: frozenset[Node] = frozenset()
        self._has_drawn = False
        self._passed: dict[torch.device, Term] = {}
        """By device, whether no guard of the open batch has failed."""

    def run(self, effects: dict[Node, Effect]) -> list[Batch]:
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
            self._done.append(self._open)
        self._open, self._passed = Batch(), {}

    def _add(self, marker: Node, effect: Effect) -> None:
        when, _, operands, sizes, _ = marker.args
        assert isinstance(operands, list) and isinstance(sizes, list)
        assert isinstance(when, Node | None)
        split = len(operands) - effect.number_count
        start = split - len(effect.written)
        with marker.graph.inserting_before(marker):
            tensors = list(map(self._kept, operands[:start]))
            pairs = zip(effect.written, operands[start:split], strict=True)
            copies = {one: terms.of(now).clone().node for one, now in pairs if not input_of(now)}
            if when and not effect.is_message:
                passed, device = ~terms.of(when), nodes.example(when).device
                earlier = self._passed.get(device)
                self._passed[device] = passed if earlier is None else earlier & passed
        written, numbers = self._written.union(copies), operands[split:]
        self._open.effects.append(
            Scheduled(
                effect,
                marker,
                when,
                tensors,
                list(sizes),
                numbers,
                written,
                self._has_drawn,
                copies,
            )
        )
        marker.graph.erase_node(marker)

    def _kept(self, tensor: Node) -> Node:
        """As it is now. A compiler drops a copy that is not needed."""
        if input_of(tensor) and not _audit.storages_of([tensor]) & self._memory:
            return tensor
        example = nodes.example(tensor)
        self._open.kept_bytes += nodes.likely_size(example.numel()) * example.element_size()
        return terms.of(tensor).clone().node  # type: ignore[no-any-return]

    def _pass(self, node: Node) -> None:
        targets = self._inputs_written_by(node)
        draws = any(map(_draws.may_draw, [node, *nodes.inside(self._module, node)]))
        if self._open.effects and (obstacle := self._obstacle(node, targets, draws)):
            _logger.info("guards and messages run ahead of `%s`: %s", nodes.name_of(node), obstacle)
            self._close(node)
        if self._open.guards:
            self._make_harmless(node, targets)
        self._written |= targets
        self._has_drawn |= draws

    def _inputs_written_by(self, node: Node) -> frozenset[Node]:
        if not self._memory or not (
            used := _audit.storages_of(node.all_input_nodes) & self._memory
        ):
            return frozenset()
        if _audit.calls_of(node) is not None:
            used &= _writes.written_by_any([node])
        return frozenset(one for one in self._inputs if _audit.storages_of([one]) & used)

    def _obstacle(self, node: Node, targets: frozenset[Node], draws: bool) -> str | None:
        """Why the open batch cannot wait until after `node`."""
        batch, guards = self._open, self._open.guards
        if batch.kept_bytes > MOST_KEPT_BYTES:
            return "they would keep too much memory alive"
        has_messages = len(guards) < len(batch.effects)
        if has_messages and not self._can_repeat and _hazards.may_raise(self._module, node):
            return "a message would be lost if it raised"
        if not guards:
            return None
        if draws and self._keeps_stream and guards[-1].has_drawn:
            return "its random draw could not be taken back"
        if targets and not _hazards.writes_values_only(node):
            return "its write could not be taken back"
        unsaved = self._unsaved(targets)
        if batch.saved_elements + sum(map(_size_of, unsaved)) > MOST_SAVED_ELEMENTS:
            return "it writes to more memory than is worth saving on every call"
        if _hazards.is_harmless(self._module, node):
            return None
        if not _hazards.has_remedy(node):
            return "it may fail on what a guard rejects"
        is_on_host = any(map(_is_on_host, node.all_input_nodes))
        if is_on_host and any(device.type != "cpu" for device in self._passed):
            return "it runs on the CPU, and needs to know that the guards have passed"
        return None

    def _unsaved(self, targets: frozenset[Node]) -> list[Node]:
        guards = self._open.guards
        return sorted(one for one in targets if any(one not in guard.copies for guard in guards))

    def _make_harmless(self, node: Node, targets: frozenset[Node]) -> None:
        with node.graph.inserting_before(node):
            for target in self._unsaved(targets):
                self._open.saved_elements += _size_of(target)
                copy = terms.of(target).detach().clone().node
                for earlier in self._open.effects:
                    earlier.copies.setdefault(target, copy)
            if node.target is nodes.ASSERT_ASYNC:
                _predicated.restrict_check(node, self._all_passed())
            elif not _hazards.is_harmless(self._module, node):
                harmless = _audit.remedy_for(node, _audit.calls_of(node) or [])
                assert harmless
                _predicated.feed_harmless(node, harmless, self._all_passed())

    def _all_passed(self) -> Node:
        device = max(self._passed, key=lambda one: one.type != "cpu")
        parts = (one if at == device else one.to(device) for at, one in self._passed.items())
        return functools.reduce(operator.and_, parts).node  # type: ignore[no-any-return]


def input_of(tensor: Node) -> Node | None:
    """The graph's input that `tensor` is, if need be detached."""
    source = tensor.all_input_nodes[0] if tensor.target == "detach" else tensor
    return source if source.op == "placeholder" else None


def _size_of(node: Node) -> int:
    return nodes.likely_size(nodes.example(node).numel())


def _is_on_host(node: Node) -> bool:
    return any(tensor.is_cpu for tensor in nodes.tensors_in(nodes.example(node)))
