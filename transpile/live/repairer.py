"""Answers each break with the next thing to try, and has the frame traced again.

The steps are: rewrite the function that broke; rewrite where the runtime's refusal points; rewrite
all that was traced; turn on torch's capture flags. What does not remove the break is taken back.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, TypeVar

import torch

from transpile.live import capture, swaps
from transpile.live.breaks import Break, Place, break_at, breaks_from, is_plumbing
from transpile.live.patches import Patches
from transpile.live.sources import Request
from transpile.live.swaps import Unit
from transpile.live.verdicts import Ledger, Verdict
from transpile.observations import BreakKind
from transpile.runtime._private import conversion
from transpile.runtime._private.conversion import Convert, Converted
from transpile.runtime._private.conversion_watch import (
    BREAKS,
    Watch,
    as_written,
    uncounted_if_raised,
    watching,
)

_T = TypeVar("_T")
_CAPTURABLE = (BreakKind.SCALAR, BreakKind.SIZE)


class _Again(BaseException):
    """Ends an attempt. Dynamo would take an `Exception` for a fault."""


class _Broken(BaseException):
    """Ends the last attempt at a whole model."""


@dataclass
class Search:
    """What has been tried for one frame."""

    root: CodeType | None
    is_whole_model: bool = False
    may_capture: bool = False
    is_capturing: bool = False
    tried: set[tuple[Place, BreakKind]] = field(default_factory=set)
    widened_for: set[Place] = field(default_factory=set)
    widened: list[Unit] = field(default_factory=list)
    pruned: set[CodeType] | None = None
    """What was traced before the idle rewrites were taken out, if that has been done."""
    captured: list[Break] = field(default_factory=list)
    before_capture: tuple[dict[Unit, Request], dict[Place, Verdict]] | None = None
    capture_failure: str = ""
    staying: set[Place] = field(default_factory=set)
    """The breaks of the attempt that was kept."""


class Repairer:
    def __init__(self, patches: Patches) -> None:
        self.patches, self.ledger = patches, Ledger()
        self.judged: set[Unit] = set()
        """Those that Dynamo has traced in their repaired form."""
        self.useful: set[Unit] = set()
        self.served: set[Place] = set()
        """The sites that are in a graph."""

    def verdicts(self) -> list[Verdict]:
        return list(self.ledger.verdicts.values())

    def attempt(self, trace: Callable[[], _T]) -> _T:
        """Repeats `trace`, which raises at a break and has no effects, until it succeeds."""
        search = Search(None, is_whole_model=True)
        while True:
            watch = _SiteWatch()
            try:
                with watching(watch, swaps.swapped_functions()):
                    return trace()
            except Exception as error:
                chain = breaks_from(error)
                if not (chain and self._try_something(search, watch, chain)):
                    self._enter_as_kept(search, watch, chain)
                    raise

    def convert(self, search: Search, convert: Convert, is_fatal: bool) -> Converted | None:
        """None if a whole model keeps a break. With `is_fatal`, such a break raises."""
        while True:
            watch = _Attempt(self, search)
            search.staying.clear()
            try:
                with (
                    uncounted_if_raised(),
                    watching(watch, swaps.swapped_functions()),
                    conversion.capturing() if search.is_capturing else contextlib.nullcontext(),
                ):
                    converted = convert()
            except _Again:
                continue
            except _Broken:
                self.patches.drop(self._idle(search.widened, watch))
                return None
            except Exception as error:
                if self._recover(search, watch, error, is_fatal):
                    continue
                if watch.served and not is_fatal and self._blame_repairs(search, watch, error):
                    # The frame itself still has the repaired code, or this would be pointless.
                    if self._is_stuck(search):
                        return conversion.uncompiled_this_time()
                    continue
                raise
            if search.is_capturing and not conversion.has_code(converted):
                self._stop_capturing(search, "torch then compiles nothing")
                continue
            self._note_result(search, watch, conversion.has_code(converted))
            return converted

    def on_break(self, search: Search, watch: Watch, error: BaseException) -> bool:
        """Returns whether to trace again."""
        chain = breaks_from(error)
        places = {found.place for found in chain}
        if chain and (search.is_whole_model or not places <= self.ledger.places("kept")):
            if self._try_something(search, watch, chain):
                return True
            if not search.is_capturing and not any(map(self.patches.is_outdated, chain)):
                self._enter_as_kept(search, watch, chain)
                if self._take_back(search, watch, chain) and not search.is_whole_model:
                    return True
        if search.is_capturing:
            return self._stop_capturing(search, chain[-1].cause if chain else "it still breaks")
        search.staying |= places
        return False

    def _try_something(self, search: Search, watch: Watch, chain: list[Break]) -> bool:
        refusals = [watch.refused[found.place] for found in chain if found.place in watch.refused]
        uses = filter(None, (break_at(refused.stack, refused.reason) for refused in refusals))
        for found in (*reversed(chain), *uses):
            if (found.place, found.kind) not in search.tried:
                search.tried.add((found.place, found.kind))
                is_changed = self.patches.repair(found)
                if is_changed or found.place not in self.ledger.verdicts and found in chain:
                    self._enter(found, "repaired")
                if is_changed and found.code is not search.root:
                    return True
        if any(map(self.patches.is_outdated, chain)):
            return False  # the next call will show
        return self._widen(search, watch, chain[-1].place) or self._start_capturing(search, chain)

    def _widen(self, search: Search, watch: Watch, place: Place) -> bool:
        """The cure may lie elsewhere: in a caller, or where a constant became a tensor."""
        if place not in search.widened_for:
            search.widened_for.add(place)
            new = self.patches.widen(watch.traced - {search.root})
            search.widened += new
        else:  # A rewrite that calls no runtime looked idle, but was needed.
            new = self.patches.widen(search.pruned or ())
            self.useful.update(new)
            search.pruned = None if search.pruned is None else set()
        return bool(new)

    def _start_capturing(self, search: Search, chain: list[Break]) -> bool:
        if not (search.may_capture and any(found.kind in _CAPTURABLE for found in chain)):
            return False
        search.may_capture, search.is_capturing, search.captured = False, True, chain
        search.before_capture = self.patches.snapshot(), dict(self.ledger.verdicts)
        return True

    def _stop_capturing(self, search: Search, why: str) -> bool:
        search.is_capturing, search.capture_failure = False, why
        if search.before_capture:
            self.patches.restore(search.before_capture[0])
            self.ledger.verdicts = search.before_capture[1]
        return True

    def _enter(self, found: Break, status: Any, reason: str = "") -> None:
        self.ledger.enter(found, status, reason, self.patches.findings_at(found.place))

    def _enter_as_kept(self, search: Search, watch: Watch, chain: list[Break]) -> None:
        for found in chain:
            if found.place in self.ledger.places("kept") and found.place not in watch.refused:
                continue  # the first reason is the true one
            refused = watch.refused.get(found.place)
            declined = (f.message for f in self.patches.findings_at(found.place) if not f.fixed)
            reason = (
                (refused and refused.reason)
                or self.patches.obstacle_at(found.place)
                or next(declined, f"no rule repairs this. {found.cause}")
            )
            if search.capture_failure:
                reason += f" (torch's capture flags do not help: {search.capture_failure})"
            self._enter(found, "kept", reason)

    def _take_back(self, search: Search, watch: Watch, chain: list[Break]) -> bool:
        """Returns whether that changes what this frame traces."""
        is_changed = self.patches.drop(self._idle(search.widened, watch))
        places = {
            found.place
            for found in chain
            if found.place not in self.served and not _depends_on_callers(watch, found)
        }
        is_own = all(found.code is search.root for found in chain)
        return (self.patches.leave(places) and not is_own) or is_changed

    def _idle(self, units: list[Unit], watch: Watch) -> list[Unit]:
        return [
            unit
            for unit in units
            if unit not in self.useful
            and not self.patches.observed_in(unit)
            and not any(unit.holds(*place) for place in watch.served)
        ]

    def prune(self, search: Search, watch: Watch) -> bool:
        """Undoes what the finished graph does not need. Later, that would cost a compilation."""
        if search.pruned is not None:
            return False
        search.pruned = set(watch.traced)
        is_changed = self.patches.drop(self._idle(search.widened, watch))
        if search.is_capturing:
            captured = set(watch.refused) - set(watch.served) - self.served
            for place in captured:
                self.ledger.change(place, "captured")
            is_changed |= self.patches.leave(captured)
        return is_changed

    def _recover(self, search: Search, watch: Watch, error: Exception, is_fatal: bool) -> bool:
        if search.is_capturing:
            chain = breaks_from(error)
            if not (chain and self._try_something(search, watch, chain)):
                self._stop_capturing(search, _first_line(error))
            return True
        if not isinstance(error, BREAKS) or not (chain := breaks_from(error)):
            return False
        if self._try_something(search, watch, chain):
            return True
        self._enter_as_kept(search, watch, chain)
        self._take_back(search, watch, chain)
        if hasattr(error, "add_note"):
            verdict = self.ledger.verdicts[chain[-1].place]
            error.add_note(f"transpile: {verdict}\nWhat to do: {verdict.advice}.")
        return False

    def _blame_repairs(self, search: Search, watch: Watch, error: Exception) -> bool:
        """Code that compiled with its breaks must go on running."""
        units = {unit for place in watch.served if (unit := self.patches.unit_at(place))}
        for unit in units:
            for found in self.patches.observed_in(unit):
                reason = f"compiling fails with the repair: {_first_line(error)}"
                self.ledger.change((unit.source.file, found.line), "kept", reason)
        search.is_whole_model = search.may_capture = False
        return self.patches.drop(units)

    def _is_stuck(self, search: Search) -> bool:
        return search.root is not None and swaps.is_outdated(search.root)

    def _note_result(self, search: Search, watch: Watch, has_code: bool) -> None:
        traced = [code for code in watch.traced if not swaps.is_outdated(code)]
        units = {self.patches.unit_at((code.co_filename, code.co_firstlineno)) for code in traced}
        self.judged.update(filter(None, units))
        if not has_code:
            return
        self.served.update(watch.served)
        repaired = self.ledger.places("repaired") - set(watch.refused)
        for unit in filter(None, units):
            # With no break left, a repair that calls no runtime has helped too.
            places = {*watch.served, *(() if search.staying else repaired)}
            if any(unit.holds(*place) for place in places):
                self.useful.add(unit)
        for found in search.captured if search.is_capturing else ():
            if found.place not in watch.served:
                self._enter(found, "captured")


class _SiteWatch(Watch):
    """Files a select or a guard under the line of its `if`."""

    def place_of(self, place: Place, entry: str) -> Place:
        return swaps.site_of(*place) if entry in ("where", "guard") else place


class _Attempt(_SiteWatch):
    def __init__(self, repairer: Repairer, search: Search) -> None:
        super().__init__()
        self._repairer, self._search = repairer, search

    def on_break(self, error: Exception) -> None:
        if self._repairer.on_break(self._search, self, error):
            raise _Again
        if self._search.is_whole_model:
            raise _Broken

    def on_graph(
        self, module: torch.fx.GraphModule, output: Any, build: Callable[[], capture.Compiled]
    ) -> capture.Compiled:
        if self._repairer.prune(self._search, self):
            raise _Again
        if not self._search.is_capturing:
            return build()
        try:
            return capture.made_exact(module, output, "write" in self.served.values(), build)
        except capture.Inexact as error:
            self._repairer._stop_capturing(self._search, str(error))
            raise _Again from None


def _depends_on_callers(watch: Watch, found: Break) -> bool:
    """A guard or a scalar read that is refused in a large graph may still serve in a small one."""
    refused = watch.refused.get(found.place)
    if not refused or refused.entry == "where":
        return False
    return sum(not is_plumbing(frame.code.co_filename) for frame in refused.stack) > 1


def _first_line(error: BaseException) -> str:
    lines = (line.strip() for line in str(error).splitlines())
    return next((line for line in lines if line and not line.endswith(":")), type(error).__name__)


def search_for(code: CodeType, **options: bool) -> Search:
    return Search(as_written(code), **options)  # type: ignore[arg-type]
