"""Keeps account of the desugarings in one function, so that none is left half done."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from transpile.analysis.python.syntax import contains_return, end_of, start_of, statements_in
from transpile.analysis.python.text import Located
from transpile.engine.matcher import Match
from transpile.rule import Fix

Place = tuple[int, int]
"""Where a site stands in the original source."""


class Unfinished(Exception):
    """The function must be rewritten again, with the sites at some places left alone."""

    def __init__(self, reasons: Mapping[Place, str]) -> None:
        self.reasons = reasons


@dataclass
class Entry:
    match: Match
    origin: Located
    is_alone: bool
    caveats: list[str] = field(default_factory=list)
    """Those of the repairs that finished it. They are reported as one."""


class Ledger:
    """All nodes here are twins, which outlast the rounds."""

    def __init__(self) -> None:
        self.entries: dict[Place, Entry] = {}
        self._places: dict[ast.AST, Place] = {}
        self._tests: set[ast.AST] = set()

    def place_of(self, node: ast.AST) -> Place:
        """A site that a desugaring made counts as the one that it came from."""
        return self._place(node) or start_of(node)

    def entry_of(self, node: ast.AST) -> Entry | None:
        place = self._place(node)
        return self.entries[place] if place else None

    def _place(self, node: ast.AST) -> Place | None:
        is_statement = isinstance(node, ast.If | ast.While)
        return self._places.get(getattr(node, "test", node)) if is_statement else None

    def add(
        self, match: Match, origin: Located, tests: list[ast.AST], written: Iterable[ast.AST]
    ) -> None:
        place = self.place_of(origin)
        self.entries.setdefault(place, Entry(match, origin, stands_alone(match.site.node)))
        self._tests.update(tests)
        new = [node.test for node in written if isinstance(node, ast.If | ast.While)]
        for test in [*tests, *new]:
            self._places.setdefault(test, place)

    def check(self, function: ast.AST, refusals: Mapping[ast.AST, str | None]) -> None:
        """`refusals` is in the order in which the sites end: the first is the cause of the rest."""
        reasons: dict[Place, str] = {}
        for node, reason in refusals.items():
            if (place := self._place(node)) and reason:
                reasons.setdefault(place, reason)
        for node in statements_in([function] if self.entries and not reasons else []):
            if (place := self._place(node)) and getattr(node, "test", None) in self._tests:
                reasons.setdefault(place, "a rule that would finish the repair is ignored here")
        if reasons:
            raise Unfinished({place: reasons[place] for place in self._causes([*reasons])})

    def _causes(self, places: list[Place]) -> Iterator[Place]:
        """The first, and the loops after it that fail on their own account."""
        end = (0, 0)
        for place in places:
            entry = self.entries[place]
            if place == places[0] or (entry.is_alone and place >= end):
                yield place
            end = max(end, end_of(entry.origin))


def stands_alone(site: ast.AST) -> bool:
    """Whether its desugaring leaves the code around it alone, so that many can be made at once."""
    return isinstance(site, ast.For | ast.While) and not contains_return(site)


def moved(fix: Fix, nodes: Mapping[ast.AST, Any]) -> Fix:
    """`fix`, with each node of an earlier parse exchanged for the one in `nodes`."""
    code = copy.copy(fix.code)
    code._holes = {
        name: nodes[hole] if isinstance(hole, ast.AST) else [nodes[part] for part in hole]
        for name, hole in code._holes.items()
    }
    return replace(fix, code=code, through=fix.through and nodes[fix.through])
