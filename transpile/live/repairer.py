"""Traces a frame again and again, while its search finds something to try."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from transpile.live import capture, swaps
from transpile.live.breaks import Place, breaks_from, headline
from transpile.live.patches import Patches
from transpile.live.search import Record, Search
from transpile.live.verdicts import Verdict
from transpile.runtime._private import conversion, hook_guards
from transpile.runtime._private.conversion import Convert, Converted
from transpile.runtime._private.conversion_watch import BREAKS, Watch, uncounted_if_raised, watching

_T = TypeVar("_T")


class _Again(BaseException):
    """Ends an attempt. Dynamo would take an `Exception` for a fault."""


class _Broken(BaseException):
    """Ends the last attempt at a whole model."""


class Repairer:
    def __init__(self, patches: Patches) -> None:
        self.record = Record(patches)

    def verdicts(self) -> list[Verdict]:
        return list(self.record.ledger.verdicts.values())

    def attempt(self, trace: Callable[[], _T]) -> _T:
        """Repeats `trace`, which raises at a break and has no effects, until it succeeds."""
        search = Search(self.record, None, is_whole_model=True)
        while True:
            watch = _SiteWatch()
            try:
                with watching(watch, swaps.swapped_functions()):
                    return trace()
            except Exception as error:
                chain = breaks_from(error)
                if not search.try_something(watch, chain):
                    search.give_up(watch, chain)
                    raise

    def convert(self, search: Search, convert: Convert, is_fatal: bool) -> Converted | None:
        """None if a whole model keeps a break. With `is_fatal`, such a break raises."""
        while True:
            watch = _Attempt(search)
            try:
                converted = watch.run(convert)
            except _Again:
                continue
            except Exception as error:
                if self._recover(search, watch, error):
                    continue
                # Code that compiled with its breaks must go on running.
                if is_fatal or not search.blame_repairs(watch, headline(error)):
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

    def _recover(self, search: Search, watch: Watch, error: Exception) -> bool:
        chain = breaks_from(error) if search.is_capturing or isinstance(error, BREAKS) else []
        if search.try_something(watch, chain):
            return True
        if search.is_capturing:
            if isinstance(error, conversion.BackendError):
                self.record.backend_failure = headline(error)
            search.stop_capturing(headline(error))
            return True
        if chain:
            search.give_up(watch, chain)
            verdict = self.record.ledger.verdicts[chain[-1].place]
            if hasattr(error, "add_note"):
                error.add_note(f"transpile: {verdict}\nWhat to do: {verdict.advice}.")
        return False


class _SiteWatch(Watch):
    """Files a select or a guard under the line of its `if`."""

    def place_of(self, place: Place, entry: str) -> Place:
        return swaps.site_of(*place) if entry in ("where", "guard") else place


class _Attempt(_SiteWatch):
    def __init__(self, search: Search) -> None:
        super().__init__()
        self._search, self._must_see_hooks = search, hook_guards.are_asked_for()

    def run(self, convert: Convert) -> Converted | None:
        self._search.staying.clear()
        with (
            uncounted_if_raised(),
            contextlib.suppress(_Broken),
            hook_guards.turned_on(),
            watching(self, swaps.swapped_functions()),
            conversion.capturing() if self._search.is_capturing else contextlib.nullcontext(),
        ):
            return convert()
        return None

    def on_break(self, error: Exception) -> None:
        if self._search.on_break(self, error):
            raise _Again
        if self._search.is_whole_model:
            raise _Broken

    def on_graph(
        self, module: torch.fx.GraphModule, output: Any, build: Callable[[], capture.Compiled]
    ) -> capture.Compiled:
        if self._search.prune(self):
            raise _Again
        hook_guards.thin(output, module, self._must_see_hooks or self._search.has_joined(self))
        if not self._search.is_capturing:
            return build()
        try:
            return capture.made_exact(module, output, "write" in self.served.values(), build)
        except capture.Inexact as error:
            self._search.stop_capturing(str(error))
            raise _Again from None
