"""A call whose values make the program raise runs in eager mode, and costs the frame no graph.

Traced, it would end in Dynamo's own error, or bring the graph breaks back for all later calls.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import NoReturn

from transpile.runtime._ahead import variants
from transpile.runtime._private import breaks, eager_calls, guard_inputs, surroundings
from transpile.runtime._private.trace import Trace
from transpile.runtime._prologue import slicing
from transpile.runtime._prologue.program import Step
from transpile.runtime._prologue.slicing import Slicer
from transpile.runtime._refusal import Refusal

MOST_EAGER_CALLS = 8
"""Each costs a trace, so a program that keeps raising gets its breaks back."""
_logger = logging.getLogger("transpile.fallback")


def watch(trace: Trace) -> None:
    history = variants.history_of(trace)
    is_allowed = history.eager_calls < MOST_EAGER_CALLS and not surroundings.break_is_fatal(trace)
    if is_allowed and (history.is_missed() or history.count):
        trace.shared("may run eagerly", history.is_missed)
        breaks.when_tracing_fails(trace, functools.partial(_after_failure, trace))
        eager_calls.allow(trace, history.note_eager_call)


def _after_failure(trace: Trace, error: BaseException) -> None:
    cause = f"tracing raised {type(error).__name__}"
    # Also in a trace for another reason. With the breaks, Dynamo would raise it past any `except`.
    if isinstance(error, IndexError):
        _end_trace(cause)
    run_eagerly(trace, cause)


class SharedMemory(Exception):
    """From a prologue."""


def fail_for_shared_memory() -> NoReturn:
    raise SharedMemory


def check_memory(trace: Trace) -> None:
    """torch would go on to use a graph for two views of one tensor on separate tensors too."""
    error, guard_inputs.latest.error = guard_inputs.latest.error, None
    if error is SharedMemory:
        run_eagerly(trace, "an input that is written shares its memory with another")


def run_eagerly(trace: Trace, cause: str) -> None:
    """Returns if the frame has no graph that was made for other values."""
    if trace.shared("may run eagerly", lambda: False):
        _end_trace(cause)


def _end_trace(cause: str) -> NoReturn:
    _logger.info("for new values %s, so this call runs in eager mode", cause)
    raise eager_calls.Wanted(restart_reason=f"for these values {cause}")


def note_guard(trace: Trace, truth: Callable[[Slicer], Step], expected: bool) -> None:
    """For a check that the graph makes only at its end."""
    with contextlib.suppress(Refusal):
        if not surroundings.is_inside_arm(trace):
            _guards(trace).append((truth(slicing.of(trace)), expected))


def require_guards(trace: Trace) -> None:
    """A size is for use only on calls that pass the checks before it. It may be huge on others."""
    program = slicing.of(trace).program
    for step, expected in _guards(trace):
        if program.evaluate(step) is not expected:
            run_eagerly(trace, "a check fails")
            raise Refusal("a check before it fails")
        program.require(step, f"{step} is {expected}")


def _guards(trace: Trace) -> list[tuple[Step, bool]]:
    return trace.shared("checks", list[tuple[Step, bool]])
