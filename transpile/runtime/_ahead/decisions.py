"""Gives a trace a value from its prologue: as a guarded constant, a SymInt or an input."""

from __future__ import annotations

import collections
import functools
import linecache
import logging
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from transpile.runtime._ahead import bad_inputs, self_contained, variants
from transpile.runtime._ahead.variants import Key, Place, Read
from transpile.runtime._devices import syncs
from transpile.runtime._effects import eager_fallback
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
    values,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.frames import RUNTIME_FOLDER
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue import slicing
from transpile.runtime._prologue.program import Raises, Step, needed_for
from transpile.runtime._prologue.slicing import Slicer
from transpile.runtime._refusal import Refusal

MOST_LISTED = 64
"""How many numbers one read may give."""
Build = Callable[[Slicer], Step]
_MOST_SIZES = 8
"""A longer list is taken to hold a pattern, such as the kinds of some tokens."""
_MOST_STEPS = 4096
_KEEPS_CHANGING = "what it reads keeps changing, and each outcome would need another graph"
_logger = logging.getLogger("transpile.prologue")


def note_site(trace: Trace) -> None:
    """Rewritten code asks for a repair here, whatever comments the function holds."""
    _marked(trace).add(surroundings.site(trace)[:2])


def _marked(trace: Trace) -> set[Place]:
    return trace.shared("marked", set[Place])


def can_decide(trace: Trace, build: Build) -> bool:
    return _step_or_none(trace, build) is not None


def has_any(trace: Trace) -> bool:
    """Whether the graph has a prologue already."""
    return bool(slicing.of(trace).program.live)


def is_known(trace: Trace, build: Build) -> bool:
    """Whether the prologue has this step already."""
    try:
        return build(slicer := slicing.of(trace)) in slicer.program.live
    except Refusal:
        return False


def decide(
    trace: Trace,
    build: Build,
    devices: Callable[[Step], Any] = lambda _: None,
    is_truth: bool = False,
) -> Value | None:
    """The value of the step that `build` makes. None leaves the break.

    `devices` gives the device for its tensors, or one for each of its items.
    """
    if (step := _step_or_none(trace, build)) is None:
        return None
    place = surroundings.site(trace)[:2]
    try:
        if step.sources and not is_truth:
            bad_inputs.require_guards(trace)
        real = slicing.of(trace).program.evaluate(step)
        _check_value(trace, step, real)
        if breaks.listener:
            breaks.listener.before_deciding(place, bool(nodes.tensors_in(real)), trace.output)
    except Refusal as refusal:
        if isinstance(refusal, Raises) and step.sources:
            bad_inputs.run_eagerly(trace, "an operator's error")
        return _left(trace, refusal)
    site = Trace(trace.tx, key=("ahead", *place))
    site.loses_frame = trace.loses_frame
    with breaks.refusing(site, [breaks.site_of(site)]):
        value = _decisions(site).value_of(site, step, real, devices(step))
        eager_fallback.keep_handlers(site)
        breaks.serve(site)
    hooks.keep_writes_to_scalars(site)
    if breaks.listener:
        breaks.listener.site_served(place, "ahead")
    return value


def _step_or_none(trace: Trace, build: Build) -> Step | None:
    place, slicer = surroundings.site(trace)[:2], slicing.of(trace)
    if not breaks.may_repair(trace) or (place not in _marked(trace) and _is_ignored(trace)):
        return None
    try:
        if reason := breaks.late_reason(trace, ("ahead", *place)):
            raise Refusal(reason)
        step = build(slicer)
        if step.sources:
            _check_surroundings(trace, place)
        slicer.check_cost(step, slicing.MOST_OPERATORS if step.sources else _MOST_STEPS)
        if len(slicer.program.live) > _MOST_STEPS:
            raise Refusal("the prologue is too long")
    except Refusal as refusal:
        return _left(trace, refusal)
    if breaks.listener:
        breaks.listener.read_traced(place, _origins(step), "")
    return step


def _left(trace: Trace, refusal: Refusal) -> None:
    place = surroundings.site(trace)[:2]
    breaks.log_withheld(trace, place)
    if breaks.listener:
        breaks.listener.read_traced(place, (), str(refusal))


def _origins(step: Step) -> tuple[str, ...]:
    return tuple(sorted({values.spelled(source).strip("`") for source in step.sources}))


def _is_ignored(trace: Trace) -> bool:
    code = surroundings.caller(trace).f_code
    last = max(line or 0 for _, _, line in code.co_lines())
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]
    return any("transpile:ignore" in line.replace(" ", "") for line in lines)


def _check_surroundings(trace: Trace, place: Place) -> None:
    if surroundings.is_exporting(trace):
        raise Refusal("an exported program has no second graph for another outcome")
    if surroundings.is_in_function_transform() or not guard_inputs.runs_once(trace):
        raise Refusal("it is read inside `vmap`, `cond` or the like")
    if autograd.may_be_recomputed():
        raise Refusal("the call may be recomputed, and must then find the same graph")
    if reason := variants.why_given_up(trace, place):
        raise Refusal(reason)


def _check_value(trace: Trace, step: Step, real: Any) -> None:
    leaves = nodes.leaves(real)
    if any(map(torch.is_tensor, leaves)):
        _check_surroundings(trace, surroundings.site(trace)[:2])
    if any(isinstance(leaf, complex) for leaf in leaves):
        raise Refusal("it is a complex number")
    if step.sources and len(leaves) > MOST_LISTED:
        _call_whole(trace, _callers(trace))
        raise Refusal(f"it gives more than {MOST_LISTED} numbers")
    if any(type(leaf) is float for leaf in leaves) and _depends_on_floats_given(trace, step):
        raise Refusal("it is a float that each call may change")


def _callers(trace: Trace) -> set[Place]:
    """The functions around a read that a prologue could call."""
    functions = filter(self_contained.holds_for, surroundings.inlined_functions(trace))
    return {variants.place_of(function.__code__) for function in functions}


def _call_whole(trace: Trace, callers: set[Place]) -> None:
    """Returns if that has been tried."""
    history = variants.history_of(trace)
    if callers - history.whole_calls:
        history.whole_calls |= callers
        history.start_over()
        breaks.trace_afresh(trace, "a function loops over what it reads from a tensor")


def _depends_on_floats_given(trace: Trace, step: Step) -> bool:
    inputs = slicing.of(trace).inputs
    given = (inputs[one] for one in needed_for([step]) if one in inputs)
    return any(
        nodes.example(node).requires_grad
        or (nodes.example(node).is_floating_point() and not guard_inputs.is_state(node))
        for node in given
    )


def _decisions(trace: Trace) -> _Decisions:
    return trace.shared("decisions", lambda: _Decisions(trace))


class _Decisions:
    """Those of one trace."""

    def __init__(self, trace: Trace) -> None:
        self._slicer, self._program = slicing.of(trace), slicing.of(trace).program
        self._history = variants.history_of(trace)
        self._is_missed = self._history.is_missed()
        self._reads: list[Read] = []
        self._sites: dict[Place, breaks.Site] = {}
        self._callers: dict[Place, set[Place]] = {}
        self._known: dict[object, Value] = {}
        self._met = collections.Counter[object]()
        self._prologue: Any = None

    def value_of(self, trace: Trace, step: Step, real: Any, device: torch.device | None) -> Value:
        if not step.sources and not nodes.tensors_in(real):
            return _constant(trace, real)
        place = surroundings.site(trace)[:2]
        if not self._sites:
            self._begin(trace)
        self._sites.setdefault(place, breaks.site_of(trace))
        self._callers.setdefault(place, set()).update(_callers(trace))
        remote = [one for one in needed_for([step]) if one.is_remote and one in self._slicer.inputs]
        syncs.note_read(trace, *(self._slicer.inputs[one] for one in remote))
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
            _call_whole(trace, _callers(trace))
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
        if has_changed and not history.is_dynamic:
            history.is_dynamic = True
            if any(type(read.value) is int and read.value > 1 for read in self._reads):
                breaks.trace_afresh(trace, "an int that is read ahead has changed")
        is_expected = history.is_dynamic or variants.are_symbols_at_once()
        is_wanted = has_changed or (is_expected and may_vary and self._depends_on_call(step))
        if not is_wanted or (is_size and real < 2):
            return self._pin(trace, step, key)
        position = self._program.output(step)
        symbol = guard_inputs.new_symbol(trace, position, real, is_size)
        self._slicer.by_source[guard_inputs.source_at(trace, position).name] = step
        hooks.watch_text_of_symbols(trace)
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

    def _begin(self, trace: Trace) -> None:
        hooks.before_graph_ends(trace, functools.partial(self._finish, trace))
        make = functools.partial(self._guard, trace, frame_graphs.discarder(trace, gives_back=True))
        guard_inputs.add_guard(trace, functools.cache(make), is_exempt=self._is_missed)
        hooks.when_inlining_breaks(trace, functools.partial(self._leave_to_python, trace))
        eager_fallback.allow_none(trace)
        backend_chain.wrap(trace, Stage.EAGER_FALLBACK, self._only_after_guard)

    def _leave_to_python(self, trace: Trace, code: types.CodeType) -> None:
        """Dynamo cannot trace what a function does with the values that it has read."""
        place = variants.place_of(code)
        _call_whole(trace, {place} & set().union(*self._callers.values()))

    def _finish(self, trace: Trace) -> None:
        if place := self._history.excess(trace, self._reads, self._is_missed):
            _call_whole(trace, self._callers[place])
            self._history.give_up(place, _KEEPS_CHANGING)
            breaks.take_back(trace, [self._sites[place]], Refusal(_KEEPS_CHANGING))
        with breaks.refusing(trace, list(self._sites.values())):
            self._require_own_memory(trace)
            syncs.add_syncs(trace, bool(self._program.fetched))
            self._prologue = self._program.build()
            with nodes.with_real_tensors():
                if self._prologue(dict(guard_inputs.locals_of(trace))) is None:
                    raise Refusal("what it reads is not the same when it is worked out again")

    def _require_own_memory(self, trace: Trace) -> None:
        """Nothing guards that an input that is written shares no memory with another.

        The break kept them apart. A module's own tensors are taken to stay as they are.
        """
        program, graph = self._program, trace.output.graph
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
                    program.require(shares, f"not {shares}")

    def _guard(
        self, trace: Trace, discard: Callable[[], None]
    ) -> tuple[Callable[[Any], bool], str]:
        history, prologue, latest = self._history, self._prologue, guard_inputs.latest
        history.note_compiled(trace, self._reads, self._is_missed, discard)
        _logger.debug("%s", self._program.source())
        for place in self._sites:
            _logger.info("%s:%d is decided ahead of the graph", *place)
            if breaks.listener:
                has_symbols = any(not r.is_pinned for r in self._reads if r.place == place)
                breaks.listener.read_decided(place, has_symbols, history.count)

        def holds(arguments: dict[str, Any]) -> bool:
            latest.owner = history
            if resume := history.resume:
                history.resume = None
                resume()
            try:
                found = None if autograd.may_be_recomputed() else prologue(arguments)
            except Exception:  # The original may not get that far.
                found = None
            latest.values = found or guard_inputs.ABSENT
            return found is not None

        places = ", ".join(f"{file}:{line}" for file, line in self._sites)
        return holds, f"a value that is read ahead of the graph has changed: {places}"

    def _only_after_guard(self, _: GraphModule, compiled: Compiled) -> Compiled:
        history, places, latest = self._history, list(self._sites), guard_inputs.latest

        def run(*inputs: Any) -> Any:
            owner, latest.owner, latest.values = latest.owner, None, guard_inputs.ABSENT
            if owner is history:
                return compiled(*inputs)
            for place in places:
                history.give_up(place, "the guard that reads it is filtered out")
            return None

        return run


def _constant(trace: Trace, real: Any) -> Value:
    if isinstance(real, list | tuple):
        items = values.tuple_of([_constant(trace, item) for item in real])
        return trace.call(list, items) if isinstance(real, list) else items
    return values.constant(real)
