"""Retries a frame with its graph breaks, so that a repair never leaves it worse off.

Whatever fails on it, in Dynamo or in the backend, is tried again with the breaks. It notices hooks
that are added later, and it is not compiled again without end.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator

from torch.fx import GraphModule

from transpile.runtime._backend import recompilations
from transpile.runtime._private import (
    backend_chain,
    breaks,
    error_texts,
    frame_graphs,
    hook_guards,
    late_backward,
    surroundings,
)
from transpile.runtime._private.backend_chain import Stage
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal

_logger = logging.getLogger("transpile.runtime")


def note_site(trace: Trace) -> None:
    recompilations.note_site(trace)
    watch(trace)


def watch(trace: Trace) -> None:
    if trace.is_first("joined") and not surroundings.is_exporting(trace):
        react = functools.partial(_after_tracing_failed, trace)
        breaks.when_tracing_fails(trace, react, is_last_resort=True)
        breaks.when_complete(trace, functools.partial(_check, trace))
        backend_chain.compile_under(trace, functools.partial(_compiling, trace), Stage.RETRY)


def _after_tracing_failed(trace: Trace, error: BaseException) -> None:
    if not isinstance(error, breaks.ROUTINE):
        _try_with_breaks(trace, f"tracing fails with the repair: {error_texts.of(error)}")


def _check(trace: Trace, module: GraphModule) -> None:
    failure = frame_graphs.state(trace).get("backward failure")
    if failure and surroundings.grad_enabled_at_entry(trace):
        _try_with_breaks(trace, failure)
    recompilations.check(trace)
    hook_guards.add(trace, module)


@contextlib.contextmanager
def _compiling(trace: Trace) -> Iterator[None]:
    state, discard = frame_graphs.state(trace), frame_graphs.discarder(trace)
    has_choice = not surroundings.break_is_fatal(trace)

    def after_backward_failed(error: Exception) -> None:
        reason = f"compiling the backward graph fails with the repair: {error_texts.of(error)}"
        _logger.warning("%s; it runs uncompiled", reason)
        if has_choice and state.setdefault("backward failure", reason) is reason:
            discard()

    try:
        with late_backward.surviving(after_backward_failed):
            yield
    except breaks.RESTART:
        raise
    except Exception as error:
        _try_with_breaks(trace, f"compiling fails with the repair: {error_texts.of(error)}")
        raise
    recompilations.note_compiled(trace)


def _try_with_breaks(trace: Trace, reason: str) -> None:
    """Returns if there is nothing to take back."""
    recompilations.retry_with_static_ints(trace)
    if not surroundings.break_is_fatal(trace):
        breaks.take_back_all(trace, Refusal(reason))
