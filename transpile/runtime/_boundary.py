"""Makes up for what the breaks did, in the Python code around a graph that no longer has them.

Each step looks for its own cause in the finished graph. A graph that has none runs bare.
A graph that is joined without a site needs `prepare`, and then `restore` from a finalizer.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from transpile.runtime import (
    _aliases,
    _batches,
    _cuda_graphs,
    _draws,
    _fallback,
    _held,
    _isolation,
    _late_writes,
    _lazy_modules,
    _masking,
    _placing,
    _segments,
    _stale_reads,
    _transfers,
    _wiring,
    _writes,
)
from transpile.runtime._flow import Flow
from transpile.runtime._outputs import Outputs
from transpile.runtime._private import autograd, breaks, hooks, modes, nodes, surroundings
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal
from transpile.runtime._scalars import Flags, Reader


def note_site(trace: Trace) -> None:
    if surroundings.is_exporting(trace):
        return
    if trace.is_first("boundary of sites"):
        prepare(trace)
        breaks.after_other_checks(
            trace, functools.partial(_restore_or_refuse, trace), is_first=True
        )
    _lazy_modules.watch(trace)
    _segments.note_site(trace)
    _fallback.note_site(trace)


def prepare(trace: Trace) -> None:
    """Must come before the end of a trace whose graph may be given to `restore`."""
    if trace.is_first("boundary"):
        _fallback.prepare(trace)


def _restore_or_refuse(trace: Trace, module: GraphModule) -> None:
    try:
        if breaks.standing(trace):
            restore(trace, module)
    except breaks.RESTART:
        raise
    except Exception as error:
        breaks.take_back_all(trace, error)


def restore(trace: Trace, module: GraphModule) -> None:
    """For a finished graph, ahead of the backend. After a Refusal, the graph is of no use."""
    if not trace.is_first("boundary restored"):
        return
    if surroundings.ends_in_break(trace) and _segments.of(trace).is_eager_frame(trace):
        # The rest would be compiled by itself, where nothing makes up for that.
        raise Refusal("torch leaves this frame in eager mode, and it has another graph break")
    outputs, written = Outputs(module), _writes.inputs_written(module.graph)
    has_gradients = any(map(nodes.needs_gradient, [*outputs.nodes, *written]))
    recipes = _aliases.numbers(outputs)
    effects = _placing.place(trace, outputs, written)
    writes = _late_writes.defer(outputs, written, has_gradients)
    deferred = [outputs.inputs[write.target] for write in writes]
    state = _fallback.plan(trace, module, written, deferred)
    lasting = _cuda_graphs.lasting_memory(trace, outputs)
    recipes |= _aliases.recipes(outputs, lasting)
    copied = _cuda_graphs.positions_of(outputs, lasting)
    _draws.give_out_unused(outputs)
    wiring = None
    if has_gradients:
        _wiring.check_subgraphs(module)
        wiring = _wiring.Wiring(trace, outputs, Flow(module.graph), written)
        wiring = wiring if wiring.is_needed else None
    else:
        outputs.finish()
    _transfers.add_waits(trace, effects.waits + outputs.waits)
    _stale_reads.prevent(module, [node for node in written if node not in deferred], has_gradients)

    if _draws.are_all_eager(trace, module):
        hooks.around_backend(trace, modes.eager_random_numbers)
    if has_gradients:
        hooks.around_backend(trace, modes.without_donated_buffers)
    if has_gradients and written:
        hooks.around_backend(trace, functools.partial(modes.cached_apart, "saved reads"))
    has_effects, has_outputs = effects.first or effects.last, len(outputs.nodes) > outputs.count
    if wiring or recipes or copied or has_effects or has_outputs:
        steps = _Steps(outputs.count, outputs.reader, effects, wiring, writes, copied, recipes)
        hooks.wrap_compiled(trace, lambda _, compiled: functools.partial(steps.run, compiled))
    if effects.wrap:
        hooks.wrap_compiled(trace, effects.wrap)
    _fallback.install(trace, state)


@dataclass(frozen=True)
class _Steps:
    count: int
    reader: Reader
    effects: _placing.Placed
    wiring: _wiring.Wiring | None
    writes: list[_late_writes.Write]
    copied: list[int]
    recipes: dict[int, _aliases.Recipe]

    def run(self, compiled: hooks.Compiled, *inputs: Any) -> list[Any]:
        wiring, call = self.wiring, None
        if self.effects.first:
            _batches.run(self.effects.first, inputs, (), ())
        # Such a DDP raises if a parameter gets no gradient, so both arms' go on getting one.
        wants_all = bool(wiring) and autograd.expects_all_gradients()
        if wiring and wiring.isolates(inputs, wants_all):
            call = _isolation.Call(wiring, compiled, inputs)
        results = list(compiled(*(call.inputs if call else inputs)))
        flags, numbers = self.reader.read(results)
        if self.effects.last:
            self._run_effects(inputs, results, flags, numbers)
        if call:
            call.connect(results, None if wants_all else flags)
        elif wiring:
            _masking.attach(wiring, results, None if wants_all else flags)
        for write in self.writes:
            write.make(inputs, results, flags)
        if self.copied:
            _cuda_graphs.copy(results, self.copied, is_isolated=bool(call))
        given, made = results[: self.count], _aliases.Call(inputs, results, flags, numbers)
        for position, recipe in self.recipes.items():
            if (original := recipe(made)) is not None:
                given[position] = original
        return given

    def _run_effects(
        self, inputs: Sequence[Any], results: list[Any], flags: Flags, numbers: list[Any]
    ) -> None:
        if not self.effects.may_give_up:
            _held.release()
        try:
            _batches.run(self.effects.last, [*inputs, *results], flags, numbers)
        except BaseException as error:
            for write in self.writes:
                if not _batches.restores(error, write.target):
                    write._replace(is_tracked=False).make(inputs, results, flags)
            raise
