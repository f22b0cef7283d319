"""The retracing loop: traces a frame again while the search has a repair to try."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

import torch

from transpile.live import capture_checks, swaps
from transpile.live._dynamo import capture_flags, conversion, exact_numbers, traced_frames
from transpile.live._dynamo.conversion import Convert, Converted
from transpile.live._dynamo.conversion_watch import Frame, Watch, uncounted_if_raised, watching
from transpile.live.breaks import (
    Place,
    breaks_from,
    headline,
    is_disabled_call,
    names_unknown_number,
    read_at,
)
from transpile.live.library_watch import LibraryWatch
from transpile.live.search import Record, Search
from transpile.live.search_progress import SearchProgress
from transpile.runtime._ahead import alternatives, python_reads
from transpile.runtime._backend import graph_wrapper, recompilations, retry, uploads
from transpile.runtime._devices import half_precision
from transpile.runtime._private import breaks, error_texts, surroundings
from transpile.runtime._private.trace import Trace
from transpile.runtime._unsupported import plain_code

_T = TypeVar("_T")
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


class _Again(BaseException):
    """Ends an attempt. Dynamo would take an `Exception` for a fault."""


class _Broken(BaseException):
    """Ends the last attempt at a whole model."""


class _Refused(BaseException):
    """Ends an attempt at a graph that may not break, and would be inexact."""


class _Idle(BaseException):
    """Ends an attempt at a frame that does too little for a graph."""


def retry_export(record: Record, trace: Callable[[], _T]) -> _T:
    """Repeats `trace`, which raises at a break and has no effects, until it succeeds."""
    search = Search(record, None, is_whole_model=True)
    while True:
        watch = _ExportWatch()
        try:
            with watching(watch, swaps.swapped_functions()):
                return trace()
        except Exception as error:
            chain = breaks_from(error)
            if not search.try_something(watch, chain):
                search.give_up(watch, chain)
                raise


def retry_frame(search: Search, convert: Convert, is_fatal: bool) -> Converted | None:
    """None if a whole model keeps a break. With `is_fatal`, such a break raises."""
    with (progress := SearchProgress()), _collecting_seldom():
        return _retry_frame(search, convert, is_fatal, progress)


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A trace makes millions of objects that last, and Python would go through them many times."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _ALLOCATIONS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def _retry_frame(
    search: Search, convert: Convert, is_fatal: bool, progress: SearchProgress
) -> Converted | None:
    while True:
        progress.note_trace()
        watch = _Attempt(search, is_fatal, progress)
        try:
            converted = watch.run(convert)
        except _Again:
            continue
        except _Idle:
            search.is_idle = True
            return conversion.uncompiled_this_time()
        except _Refused as refused:
            capture_flags.refuse_whole_graph(str(refused))
        except Exception as error:
            if search.on_error(watch, error):
                continue
            # The runtime answers for the trace, but Dynamo builds the guards after it.
            reason = f"compiling fails with the repair: {headline(error)}"
            if is_fatal or not search.blame_sites(watch, reason):
                raise
            if search.root and swaps.is_outdated(search.root):  # this frame cannot change
                return conversion.uncompiled_this_time()
            continue
        if converted is None:
            search.drop_idle(watch)
        elif search.is_capturing and not conversion.has_code(converted):
            search.stop_capturing("torch then compiles nothing")
            continue
        else:
            search.note_result(watch, conversion.has_code(converted))
        return converted


class _SiteWatch(Watch):
    """Files a `where` or a guard under the line of its `if`."""

    def place_of(self, place: Place, entry: str) -> Place:
        return swaps.site_of(*place) if entry in ("ahead", "guard", "where") else place


class _ExportWatch(_SiteWatch):
    def on_start(self, trace: Trace) -> None:
        exact_numbers.begin(trace)


class _Attempt(_SiteWatch):
    def __init__(self, search: Search, is_fatal: bool, progress: SearchProgress) -> None:
        super().__init__()
        self._search, self._is_fatal, self._progress = search, is_fatal, progress
        self._has_reached_backend = False
        self._trace: Trace | None = None
        self._libraries: LibraryWatch | None = None
        self._has_flags = search.is_capturing or is_fatal  # as `fullgraph=True` sets them too

    def run(self, convert: Convert) -> Converted | None:
        self._search.remaining.clear()
        self._search.ends_at_eager_call = False
        with (
            uncounted_if_raised(),
            contextlib.suppress(_Broken),
            watching(self, swaps.swapped_functions()),
            capture_flags.turned_on() if self._search.is_capturing else contextlib.nullcontext(),
        ):
            return convert()
        return None

    def on_break(self, error: Exception) -> None:
        if self._trace and names_unknown_number(error):
            alternatives.give_way(self._trace)
        if self._trace:
            recompilations.note_break(self._trace)
        self._end_if_idle()
        if self._libraries and self._libraries.has_stopped_at(error):
            if tail := self._libraries.make_tail_eager():
                self._search.note_eager(tail, "")
                raise _Again
            self._search.ends_at_eager_call = True
        else:
            # No repair removes the first, and the second would be the end of the flags.
            if is_disabled_call(error) or self._search.is_capturing:
                self._make_eager(error)
            if self._search.on_break(self, error):
                raise _Again
            self._make_eager(error)
        if self._search.is_whole_model:
            raise _Broken

    def _make_eager(self, error: BaseException) -> None:
        if self._libraries and (visits := self._libraries.make_eager(error)):
            chain = breaks_from(error)
            why = chain[-1].cause if chain else f"Dynamo fails on it ({error_texts.of(error)})"
            self._search.note_eager(visits, why)
            raise _Again

    def _stop(self, trace: Trace) -> None:
        if not self._search.is_whole_model:
            self._end_if_idle()
            traced_frames.end_graph_before_loop(trace)

    def _end_if_idle(self) -> None:
        """Around eager calls, there may be nothing left but to work out what they are given."""
        is_piece = self._search.eager_calls and not self._search.is_whole_model
        if is_piece and self._libraries and self._libraries.is_idle():
            raise _Idle

    def on_start(self, trace: Trace) -> None:
        self._has_reached_backend, self._trace = False, trace
        if not self._is_fatal:
            self._libraries = LibraryWatch(
                trace,
                self._search.eager_calls,
                functools.partial(self._stop, trace),
                self._make_eager,
            )
        graph_wrapper.prepare(trace)
        retry.watch_numbers(trace)
        if self._search.is_capturing:  # Hooks that come later go first.
            capture_checks.begin(trace, self._search.forbid_capture)
        if self._search.decides_ahead:
            python_reads.begin(trace)
            plain_code.begin(trace)
        if self._has_flags:
            capture_flags.note_identities(trace)
        if self._search.is_capturing:
            capture_flags.observe_captures(trace, capture_checks.note_break)

    def on_read(self, stack: list[Frame], is_size: bool) -> None:
        self._end_if_idle()
        if (found := read_at(stack, is_size)) and self._search.on_read(self, found):
            raise _Again

    def before_substituting(self, place: Place) -> None:
        self._search.on_substitution(place[0])

    def on_end(self, trace: Trace) -> None:
        if not surroundings.ends_in_break(trace):  # Else `on_break` has asked.
            self._end_if_idle()
        if self._search.needs_repair and not self._search.has_joined(self):
            raise _Broken
        if self._search.has_joined(self):
            retry.watch(trace)
            half_precision.watch(trace)
            uploads.watch(trace)
            breaks.after_other_checks(trace, functools.partial(self._finish, trace), is_first=True)

    def _finish(self, trace: Trace, module: torch.fx.GraphModule) -> None:
        try:
            if self._search.is_capturing or (self._is_fatal and self._search.has_met_break(self)):
                capture_checks.make_exact(trace, module)
                capture_flags.refuse_assumptions(trace, self._refuse_flags)
            if not (breaks.standing(trace) or self._search.is_bare):
                graph_wrapper.restore(trace, module)
        except capture_checks.Inexact as error:
            self._refuse_flags(str(error))
        except breaks.RESTART:
            raise
        except Exception as error:
            breaks.take_back_all(trace, error)
            self._search.is_bare = True
            raise _Again from None  # The graph may be half changed.

    def _refuse_flags(self, reason: str) -> NoReturn:
        if self._is_fatal:
            raise _Refused(reason) from None
        self._search.unjoin(self, reason, self._has_reached_backend)
        raise _Again from None

    def graph_refused(self, reason: str) -> None:
        if self._search.unjoin(self, reason, self._has_reached_backend):
            raise _Again

    def on_graph(self) -> None:
        if self._search.prune(self):
            raise _Again
        self._has_reached_backend = True
        self._progress.note_graph()


class Frozen(Watch):
    """Repairs nothing more, but looks after the repairs that have been made."""

    def on_end(self, trace: Trace) -> None:
        if swaps.units_of(self.traced):
            retry.watch(trace)
