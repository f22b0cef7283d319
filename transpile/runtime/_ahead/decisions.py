"""Gives a trace a value from its prologue: as a guarded constant, a SymInt or an input."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch

from transpile.runtime._ahead import bad_inputs, drawing, eligibility, guarding, variants
from transpile.runtime._ahead.variants import Key, Read
from transpile.runtime._devices import syncs
from transpile.runtime._effects import eager_fallback
from transpile.runtime._private import (
    breaks,
    guard_inputs,
    hooks,
    nodes,
    surroundings,
    symbols,
    values,
)
from transpile.runtime._private.frames import RUNTIME_FOLDER
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue import slicing
from transpile.runtime._prologue.program import Raises, Step, needed_for
from transpile.runtime._refusal import Refusal

_MOST_SIZES = 8
"""A longer list is taken to hold a pattern, such as the kinds of some tokens."""


def decide(
    trace: Trace,
    build: eligibility.Build,
    devices: Callable[[Step], Any] = lambda _: None,
    is_truth: bool = False,
    finish: Callable[[Trace, Step, Value], Value] = lambda site, step, value: value,
) -> Value | None:
    """The value of the step that `build` makes. None leaves the break.

    `devices` gives the device for its tensors, or one for each of its items. `finish` is called at
    the site, and may refuse it.
    """
    if (step := eligibility.step_for(trace, build)) is None:
        return None
    place = surroundings.site(trace)[:2]
    try:
        if step.sources and not is_truth:
            bad_inputs.require_guards(trace)
        real = slicing.of(trace).program.evaluate(step)
        eligibility.check_value(trace, step, real)
        if breaks.listener:
            breaks.listener.before_deciding(place, bool(nodes.tensors_in(real)), trace.output)
    except Refusal as refusal:
        if isinstance(refusal, Raises) and step.sources:
            bad_inputs.run_eagerly(trace, "an operator raises")
        eligibility.leave(trace, refusal)
        return None
    site = Trace(trace.tx, key=eligibility.key_of(place))
    site.loses_frame = trace.loses_frame
    with breaks.refusing(site, [breaks.site_of(site)]):
        if step.sources or nodes.tensors_in(real):
            value = site.shared("answers", lambda: _Answers(site)).to(site, step, devices(step))
        else:
            value = _constant(site, real)
        value = finish(site, step, value)
        eager_fallback.keep_handlers(site)
        breaks.serve(site)
    hooks.keep_writes_to_scalars(site)
    if breaks.listener:
        breaks.listener.site_served(place, "ahead")
    return value


def _constant(trace: Trace, real: Any) -> Value:
    if isinstance(real, list | tuple):
        items = values.tuple_of([_constant(trace, item) for item in real])
        return trace.call(list, items) if isinstance(real, list) else items
    return values.constant(real)


class _Answers:
    """Those of one trace. The same step always has the same one."""

    def __init__(self, trace: Trace) -> None:
        self._slicer, self._program = slicing.of(trace), slicing.of(trace).program
        self._history, self._guard = variants.history_of(trace), guarding.Guard(trace)
        self._reads = self._guard.reads
        self._known: dict[object, Value] = {}
        self._met = collections.Counter[object]()

    def to(self, trace: Trace, step: Step, device: Any) -> Value:
        self._guard.note_site(trace)
        inputs = self._slicer.inputs
        syncs.note_read(trace, *(inputs[one] for one in needed_for([step]) if one in inputs))
        own = (f[:2] for f in surroundings.stack(trace) if not f[0].startswith(RUNTIME_FOLDER))
        self._met[stack := tuple(own)] += 1
        return self._value(trace, step, (stack, self._met[stack]), device)

    def _value(self, trace: Trace, step: Step, key: Key, device: Any) -> Value:
        real = self._program.evaluate(step)
        self._program.require(step, f"type({step}) is {self._program.text(type(real))}")
        if isinstance(real, list | tuple):
            return self._items(trace, step, key, device)
        if (step, device) not in self._known:
            if torch.is_tensor(real):
                self._known[step, device] = self._tensor(trace, step, key, device)
            elif type(real) is int:
                self._known[step, device] = self._int(trace, step, key, False, real > 1)
            else:
                self._known[step, device] = self._pin(trace, step, key)
        return self._known[step, device]

    def _items(self, trace: Trace, step: Step, key: Key, device: Any) -> Value:
        real = self._program.evaluate(step)
        if len(real) > _MOST_SIZES or self._history.has_changed((*key, "len"), len(real)):
            variants.call_whole(trace, variants.callers(trace))
        self._pin(trace, self._program.add(f"len({step})"), (*key, "len"))
        devices = device if isinstance(device, list | tuple) else [device] * len(real)
        items = [
            self._value(trace, self._program.add(f"{step}[{at}]"), (*key, at), own)
            for at, own in enumerate(devices)
        ]
        return trace.call(type(real) if type(real) is list else tuple, values.tuple_of(items))

    def _pin(self, trace: Trace, step: Step, key: Key) -> Value:
        real, text = self._program.evaluate(step), self._program.text
        is_float = type(real) is float  # NaN is itself here, and -0.0 is not 0.0
        test = f"repr({step}) == {text(repr(real))}" if is_float else f"{step} == {text(real)}"
        self._program.require(step, test)
        self._reads.append(Read(key, surroundings.site(trace)[:2], real))
        return values.constant(real)

    def _int(self, trace: Trace, step: Step, key: Key, is_size: bool, may_vary: bool) -> Value:
        real, history = self._program.evaluate(step), self._history
        has_changed = history.has_changed(key, real) and variants.may_be_symbols()
        if has_changed and not history.has_symbols:
            history.has_symbols = True
            if any(type(read.value) is int and read.value > 1 for read in self._reads):
                breaks.trace_afresh(trace, "an int that is read ahead has changed")
        is_expected = history.has_symbols or variants.are_symbols_at_once()
        # An index, such as a timestep, changes no shape, so its symbol costs the kernels nothing.
        is_index = not is_size and surroundings.is_indexing(trace) and variants.may_be_symbols()
        is_likely = is_index or (is_expected and may_vary)
        is_wanted = has_changed or (is_likely and self._depends_on_call(step))
        is_wanted |= drawing.is_drawn(step) and not is_size and variants.may_be_symbols()
        if not is_wanted or (is_size and real < 2):
            return self._pin(trace, step, key)
        position = self._program.output(step)
        symbol = guard_inputs.new_symbol(trace, position, real, is_size)
        self._slicer.by_source[guard_inputs.source_at(trace, position).name] = step
        symbols.watch_backed(trace)
        self._reads.append(Read(key, surroundings.site(trace)[:2], real, values.example(symbol)))
        return symbol

    def _depends_on_call(self, step: Step) -> bool:
        """What buffers alone determine, such as a stride, seldom changes."""
        inputs = self._slicer.inputs
        loads = (one for one in needed_for([step]) if one.sources and not one.operands)
        return any(one not in inputs or not guard_inputs.is_state(inputs[one]) for one in loads)

    def _tensor(self, trace: Trace, step: Step, key: Key, device: Any) -> Value:
        program, sizes = self._program, []
        real = program.evaluate(step)
        for dim in range(real.dim()):
            size = program.add(f"{step}.shape[{dim}]")
            made = self._int(trace, size, (*key, "size", dim), True, dim == real.dim() - 1)
            sizes.append(values.example(made) if values.is_symbol(made) else real.shape[dim])
        program.require(step, f"{step}.dim() == {real.dim()}")
        program.require(step, f"{step}.dtype is {program.text(real.dtype)}")
        given = dense = program.add(f"{step}.contiguous()")
        if device is not None and device.type != "cpu":
            given = program.add(f"{dense}.to({program.text(device)}, non_blocking=True)")
        position = program.output(given)
        self._slicer.by_source[guard_inputs.source_at(trace, position).name] = dense
        return guard_inputs.new_tensor(trace, position, program.evaluate(given), sizes)
