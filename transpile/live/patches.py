"""The repairs that one compiled model, or one export, has asked for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from types import CodeType

from transpile.engine.registry import rule_named
from transpile.findings import Finding
from transpile.hook.loader import checked_opt_ins
from transpile.live import sources, swaps
from transpile.live._dynamo.conversion_watch import LOCK
from transpile.live.breaks import Break, Place
from transpile.live.files import is_internal
from transpile.live.sources import Request, Unrepairable, quietly
from transpile.live.swaps import Unit
from transpile.observations import Observation


@dataclass(frozen=True)
class Change:
    file: str
    line: int
    function: str
    before: str
    after: str
    findings: tuple[Finding, ...]


class Patches:
    def __init__(self, enable: Collection[str] = ()) -> None:
        self._blank = Request(enable=frozenset(checked_opt_ins(enable)))
        self.units: list[Unit] = []
        """Those in which this owner has asked for repairs."""
        self.obstacles: dict[Place, str] = {}
        self.findings: dict[Place, tuple[Finding, ...]] = {}
        """What the rules said when they were asked to repair a break there."""
        self.exclusion_of = functools.cache(sources.exclusion_of)

    def repair(self, found: Break, but_last_resort: bool = False) -> bool:
        """Rewrites the function that holds the break. Returns whether any code changed."""
        with LOCK, quietly():
            try:
                return self._repair(found, but_last_resort)
            except Unrepairable as error:
                self.obstacles[found.place] = str(error)
                return False

    def _repair(self, found: Break, but_last_resort: bool) -> bool:
        unit = swaps.unit_at(*found.place)
        old = unit.requests.get(self, self._blank)
        observed = old.observed if found.is_refusal else old.observed | {found.observation}
        request = replace(old, observed=observed, left=old.left - {found.line})
        findings = self.findings[found.place] = unit.repair(request).at(found.line)
        fixes = (rule_named(finding.rule) for finding in findings if finding.fixed)
        if all(but_last_resort and rule.last_resort for rule in fixes):
            return False
        changed = self._ask({unit: request}, is_forced=True)
        if unit.has_foreign_code and not unit.swapped:
            self.drop([unit])
            raise Unrepairable("its code is not what its source file now compiles to")
        return changed

    def widen(self, codes: Iterable[CodeType]) -> list[Unit]:
        """Rewrites the sites that the source of these functions shows. Returns the new units."""
        requests = {}
        with LOCK, quietly():
            for code in codes:
                with contextlib.suppress(Unrepairable):
                    if not is_internal(code.co_filename):
                        unit = swaps.unit_at(code.co_filename, code.co_firstlineno)
                        if not unit.requests and unit.repair(self._blank).tree:
                            requests[unit] = self._blank
            self._ask(requests)
        return list(requests)

    def leave(self, places: Iterable[Place]) -> bool:
        """Gives these sites their original form back. Returns whether any code changed."""
        requests: dict[Unit, Request] = {}
        with LOCK, quietly():
            for file, line in places:
                if unit := self.unit_at((file, line)):
                    old = requests.get(unit, unit.requests[self])
                    observed = frozenset(one for one in old.observed if one.line != line)
                    requests[unit] = replace(old, observed=observed, left=old.left | {line})
            return self._ask(requests)

    def drop(self, units: Iterable[Unit]) -> bool:
        """Gives these functions their original code back. Returns whether any code changed."""
        with LOCK, quietly():
            dropped = [unit for unit in list(units) if unit.requests.pop(self, None)]
            self.units = [unit for unit in self.units if unit not in dropped]
            return swaps.apply(dropped)

    def snapshot(self) -> dict[Unit, Request]:
        return {unit: unit.requests[self] for unit in self.units}

    def restore(self, snapshot: dict[Unit, Request]) -> None:
        with LOCK, quietly():
            self.drop(unit for unit in self.units if unit not in snapshot)
            self._ask(snapshot)

    def undo(self) -> None:
        self.drop(self.units)

    def unit_at(self, place: Place) -> Unit | None:
        return next((unit for unit in self.units if unit.holds(*place)), None)

    def observed_in(self, unit: Unit) -> frozenset[Observation]:
        return unit.requests.get(self, self._blank).observed

    def changes(self) -> list[Change]:
        changes = []
        for unit in self.units:
            repair, names = unit.repair(unit.requests[self]), [f.__qualname__ for f in unit.swapped]
            if repair.tree and names:
                place = unit.source.file, unit.span[0], min(names, key=len)
                changes.append(Change(*place, repair.before, repair.after, repair.findings))
        return changes

    def _ask(self, requests: dict[Unit, Request], is_forced: bool = False) -> bool:
        for unit, request in requests.items():
            unit.repair(request)  # raises before anything has changed
            unit.requests[self] = request
            self.units += [unit] * (unit not in self.units)
        return swaps.apply(requests, is_forced)
