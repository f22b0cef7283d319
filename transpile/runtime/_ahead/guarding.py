"""Runs the finished prologue as one of Dynamo's guards, ahead of each call of its graph."""

from __future__ import annotations

import functools
import logging
import types
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node

from transpile.runtime._ahead import bad_inputs, variants
from transpile.runtime._ahead.variants import Place, Read
from transpile.runtime._devices import syncs
from transpile.runtime._effects import eager_fallback
from transpile.runtime._graph import assignment_checks
from transpile.runtime._operators import mutations
from transpile.runtime._private import (
    autograd,
    backend_chain,
    breaks,
    frame_graphs,
    guard_inputs,
    hooks,
    nodes,
    surroundings,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.trace import Trace
from transpile.runtime._prologue import slicing
from transpile.runtime._refusal import Refusal

_KEEPS_CHANGING = "what it reads keeps changing, and each outcome would need another graph"
_logger = logging.getLogger("transpile.prologue")


class Guard:
    """That of the graph which is being traced."""

    def __init__(self, trace: Trace) -> None:
        self.reads: list[Read] = []
        self._slicer, self._program = slicing.of(trace), slicing.of(trace).program
        self._history = variants.history_of(trace)
        self._is_missed = self._history.is_missed()
        self._sites: dict[Place, breaks.Site] = {}
        self._callers: dict[Place, set[Place]] = {}
        self._prologue: Any = None
        hooks.before_graph_ends(trace, functools.partial(self._finish, trace))
        make = functools.partial(self._guard, trace, frame_graphs.discarder(trace, gives_back=True))
        guard_inputs.add_guard(trace, functools.cache(make), is_exempt=self._is_missed)
        hooks.when_inlining_breaks(trace, functools.partial(self._leave_to_python, trace))
        eager_fallback.allow_none(trace)
        backend_chain.wrap(trace, Stage.EAGER_FALLBACK, self._only_after_guard)

    def note_site(self, trace: Trace) -> None:
        place = surroundings.site(trace)[:2]
        self._sites.setdefault(place, breaks.site_of(trace))
        self._callers.setdefault(place, set()).update(variants.callers(trace))

    def _leave_to_python(self, trace: Trace, code: types.CodeType) -> None:
        """Dynamo cannot trace what a function does with the values that it has read."""
        place = variants.place_of(code)
        variants.call_whole(trace, {place} & set().union(*self._callers.values()))

    def _finish(self, trace: Trace) -> None:
        if place := self._history.excess(trace, self.reads, self._is_missed):
            variants.call_whole(trace, self._callers[place])
            self._history.give_up(place, _KEEPS_CHANGING)
            breaks.forget_earlier_traces(trace)  # A select may have been refused in its favour.
            breaks.take_back(trace, [self._sites[place]], Refusal(_KEEPS_CHANGING))
        with breaks.refusing(trace, list(self._sites.values())):
            self._keep_marked_sizes(trace)
            if any(map(_assigns_weight, trace.output.graph.nodes)):
                raise Refusal(
                    "the graph assigns to the `.data` of a weight, and would lose its gradient"
                )
            assignment_checks.check(trace, trace.output.graph)
            self._require_own_memory(trace)
            syncs.add_syncs(trace, self._program.has_transfer)
            with nodes.with_real_tensors():
                self._prologue = self._program.build(self._slicer.settings())
                if self._prologue(dict(guard_inputs.locals_of(trace))) is None:
                    raise Refusal("what it reads is not the same when it is worked out again")

    def _keep_marked_sizes(self, trace: Trace) -> None:
        if guard_inputs.breaks_marked_size(trace):
            if self._history.has_symbols:
                raise Refusal("it would constrain a size that `mark_dynamic` has marked")
            self._history.has_symbols = True
            breaks.trace_afresh(trace, "a size that is marked as dynamic has become a constant")

    def _require_own_memory(self, trace: Trace) -> None:
        """Nothing guards that an input that is written shares no memory with another.

        The break kept them apart. A module's own tensors are taken to stay as they are.
        """
        program, graph = self._program, trace.output.graph
        fail = program.constant(bad_inputs.fail_for_shared_memory)
        read = {self._slicer.inputs[step] for step in program.live & self._slicer.inputs.keys()}
        inputs = graph.find_nodes(op="placeholder")
        tensors = [node for node in inputs if guard_inputs.is_frames_tensor(node)]
        given = {node for node in tensors if not guard_inputs.is_state(node)}
        for written in set(mutations.inputs_written(graph)).intersection(tensors):
            own = program.load(guard_inputs.source_of(written))
            for other in sorted((read | given if written in given else read) - {written}):
                if nodes.example(other).dtype == nodes.example(written).dtype:
                    step = program.load(guard_inputs.source_of(other))
                    pair = f"{step}.untyped_storage() is {own}.untyped_storage()"
                    if program.evaluate(shares := program.add(pair, True)):
                        raise Refusal("an input that is written shares its memory with another")
                    program.require(shares, f"not {shares} or {fail}()")

    def _guard(
        self, trace: Trace, discard: Callable[[], None]
    ) -> tuple[Callable[[Any], bool], str]:
        history, prologue, latest = self._history, self._prologue, guard_inputs.latest
        history.note_compiled(trace, self.reads, self._is_missed, discard)
        for place in self._sites:
            _logger.info("%s:%d is decided ahead of the graph", *place)
            if breaks.listener:
                has_symbols = any(not r.is_pinned for r in self.reads if r.place == place)
                breaks.listener.read_decided(place, has_symbols, history.count)

        def holds(arguments: dict[str, Any]) -> bool:
            latest.owner = history
            if resume := history.resume:
                history.resume = None
                resume()
            try:
                found = None if autograd.may_be_recomputed() else prologue(arguments)
            except Exception as error:  # The original may not get that far.
                found, latest.error = None, type(error)
            latest.values = found or guard_inputs.ABSENT
            return found is not None

        places = ", ".join(f"{file}:{line}" for file, line in self._sites)
        return holds, f"a value that is read ahead of the graph has changed: {places}"

    def _only_after_guard(self, _: GraphModule, compiled: Compiled) -> Compiled:
        history, places, latest = self._history, list(self._sites), guard_inputs.latest

        def run(*inputs: Any) -> Any:
            owner, latest.owner, latest.values = latest.owner, None, guard_inputs.ABSENT
            if owner is history:
                latest.error = None
                return compiled(*inputs)
            for place in places:
                history.give_up(place, "the guard that reads it is filtered out")
            return None

        return run


def _assigns_weight(node: Node) -> bool:
    return nodes.assigns_data(node) and nodes.needs_gradient(node.all_input_nodes[0])
