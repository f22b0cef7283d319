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

from transpile.runtime._backend import recompilations, repeated_layers
from transpile.runtime._private import (
    backend_chain,
    breaks,
    error_texts,
    frame_graphs,
    hook_guards,
    late_backward,
    surroundings,
    symbols,
)
from transpile.runtime._private.backend_chain import Stage
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal

_logger = logging.getLogger("transpile.runtime")


def note_site(trace: Trace) -> None:
    recompilations.note_site(trace)
    symbols.watch_backed(trace)
    watch(trace)


def watch(trace: Trace) -> None:
    if not (_is_joined(trace) or surroundings.is_exporting(trace)):
        trace.shared("joined", list[bool]).append(True)
        watch_numbers(trace)
        breaks.when_complete(trace, functools.partial(_check, trace))


def _is_joined(trace: Trace) -> bool:
    return bool(trace.shared("joined", list[bool]))


def watch_numbers(trace: Trace) -> None:
    """From the start of a trace, whether or not its graph will hold a repair."""

    def check(_: GraphModule) -> None:
        if not _is_joined(trace):
            recompilations.make_numbers_dynamic(trace)

    if trace.is_first("numbers"):
        react = functools.partial(_after_tracing_failed, trace)
        breaks.when_tracing_fails(trace, react, is_last_resort=True)
        breaks.when_complete(trace, check)
        backend_chain.compile_under(trace, functools.partial(_compiling, trace), Stage.RETRY)


def _after_tracing_failed(trace: Trace, error: BaseException) -> None:
    if isinstance(error, breaks.ROUTINE):
        recompilations.retry_with_constants(trace)
    else:
        _try_with_breaks(trace, f"tracing fails with the repair: {error_texts.of(error)}")


def _check(trace: Trace, module: GraphModule) -> None:
    if failure := frame_graphs.failure(trace):
        _try_with_breaks(trace, failure)
    recompilations.check(trace)
    hook_guards.add(trace, module)


@contextlib.contextmanager
def _compiling(trace: Trace) -> Iterator[None]:
    withdraw = frame_graphs.withdrawer(trace, in_grad_mode_only=True)

    def after_backward_failed(error: Exception) -> None:
        reason = f"compiling the backward graph fails with the repair: {error_texts.of(error)}"
        _logger.warning("%s; it runs uncompiled", reason)
        withdraw(reason)

    surviving = late_backward.surviving(after_backward_failed)
    try:
        with surviving if _is_joined(trace) else contextlib.nullcontext():
            yield
    except breaks.RESTART:
        raise
    except Exception as error:
        _try_with_breaks(trace, f"compiling fails with the repair: {error_texts.of(error)}")
        raise
    recompilations.note_compiled(trace)


def _try_with_breaks(trace: Trace, reason: str) -> None:
    """Returns if there is nothing to take back."""
    repeated_layers.retry_inlined(trace, reason)
    recompilations.retry_with_constants(trace)
    if _is_joined(trace) and not surroundings.break_is_fatal(trace):
        breaks.take_back_all(trace, Refusal(reason))
