"""Prints, log lines and warnings, as nodes of the graph."""

from __future__ import annotations

import logging
import warnings

from transpile.runtime._devices import syncs
from transpile.runtime._effects import call_stack, eager_fallback, free_variables, markers
from transpile.runtime._effects.message_values import CannotCarry, Inputs, Recipe, Snapshot
from transpile.runtime._private import breaks, cells, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal

_NO_INPUTS = Inputs((), (), ())


def write(trace: Trace) -> Value | None:
    """Returns None for a function that is no writer of messages, to be traced as usual."""
    function = trace.argument("function")
    writer = logging.Logger if _is_late(trace, function) else _as_writer(function)
    if writer is not None and surroundings.is_exporting(trace):
        return values.constant(None)  # as strict export drops any message
    if writer is None or values.is_handled_by_dynamo(writer):
        return None
    breaks.recall(trace)
    markers.check_surroundings(trace)
    eager_fallback.keep_handlers(trace)
    if writer is warnings.warn and surroundings.is_inside_try(trace):
        raise Refusal("a warning may be raised as an error, and a `try` around it would not see it")
    is_always_shown = not surroundings.is_inside_arm(trace)
    snapshot = Snapshot(trace, may_run_any_code=False, is_always_shown=is_always_shown)
    with markers.harmlessly(trace):
        callee = _argument(trace, snapshot, function)
        args = [_argument(trace, snapshot, item) for item in trace.items(trace.argument("args"))]
        kwargs = {
            values.as_immutable(name): _argument(trace, snapshot, item)
            for name, item in trace.entries(trace.argument("kwargs"))
        }
    snapshot.description.append(list(kwargs))
    syncs.note_read(trace, *(number.node for number in snapshot.numbers))

    def call(inputs: Inputs) -> object:
        positional = [recipe(inputs) for recipe in args]
        return callee(inputs), positional, {name: kwargs[name](inputs) for name in kwargs}

    def is_muted() -> bool:
        return call_stack.is_muted(callee(_NO_INPUTS))

    # Code in an argument may raise, whether or not the message is shown.
    muting = None if snapshot.runs_code else is_muted
    may_raise = snapshot.runs_code or writer is warnings.warn
    return markers.emit(trace, None, snapshot, call, muting, is_message=True, may_raise=may_raise)


def _as_writer(function: Value) -> object:
    if method := values.bound_method(function):
        receiver = values.as_object(method[0])
        is_logger = isinstance(receiver, logging.Logger | logging.LoggerAdapter)
        return getattr(receiver, method[1], None) if is_logger else None
    real = values.as_object(function)
    is_logging = getattr(logging, str(getattr(real, "__name__", "")), None) is real
    return real if real is print or real is warnings.warn or is_logging else None


def _is_late(trace: Trace, value: Value) -> bool:
    return values.type_of(value) is values.as_object(trace.argument("late_type"))


def _argument(trace: Trace, snapshot: Snapshot, value: Value) -> Recipe:
    if not _is_late(trace, value):
        return snapshot.of(value)
    thunk = trace.attribute(value, "thunk")
    cells.note_arm(trace, thunk)
    if (code := values.code_of(thunk)) and free_variables.reads_in_generator(code):
        trace.loses_frame = True
    try:
        return snapshot.result_of(thunk)
    except CannotCarry:
        # Dynamo may be able to follow what we cannot carry over, such as a call of a helper.
        return snapshot.of(trace.call(thunk))
