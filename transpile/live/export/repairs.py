"""The repairs of a non-strict export."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace

from transpile.engine.registry import load_rules, rule_named
from transpile.live import swaps
from transpile.live._dynamo.conversion_watch import LOCK
from transpile.live.breaks import Break, Place
from transpile.live.patches import Patches
from transpile.live.sources import Unrepairable, quietly
from transpile.live.swaps import Unit

EVERY_EXPERT = frozenset(rule.name for rule in load_rules() if rule.is_free_in_export)
"""It costs nothing here: each expert still gets only its own rows, which may be none."""


class Repairs(Patches):
    def __init__(self) -> None:
        super().__init__()
        self._declined: set[Place] = set()
        self.expert_loops: list[Unit] = []

    def repair(self, found: Break, but_last_resort: bool = False) -> bool:
        """The last resort only marks a read for Dynamo."""
        return found.place not in self._declined and super().repair(found, but_last_resort=True)

    def decline(self, places: set[Place]) -> bool:
        """Gives these sites their original form for good. Returns whether one was repaired."""
        new, self._declined = places - self._declined, self._declined | places
        findings = [one for place in new for one in self.findings.get(place, ())]
        # The search may have taken a refused repair back already.
        fixes = (rule_named(one.rule) for one in findings if one.fixed)
        return self.leave(new) or not all(rule.last_resort for rule in fixes)

    def run_every_expert(self, places: Iterable[Place]) -> bool:
        """Rewrites the first new expert loop that a function at these lines has."""
        for place in places:
            with LOCK, quietly(), contextlib.suppress(Unrepairable):
                unit = swaps.unit_at(*place)
                old = unit.requests.get(self, self._blank)
                request = replace(old, enable=EVERY_EXPERT, left=frozenset())
                rules = {one.rule for one in unit.repair(request).findings if one.fixed}
                if unit not in self.expert_loops and rules & EVERY_EXPERT:
                    self.expert_loops.append(unit)
                    return self._ask({unit: request}, is_forced=True)
        return False

    def is_in_expert_loop(self, file: str, line: int) -> bool:
        """Or elsewhere in the function of one that has been rewritten."""
        return any(unit.holds(file, line) for unit in self.expert_loops)
