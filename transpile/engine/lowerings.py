"""Keeps account of the lowerings in one function, so that none is left half done."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from transpile.analysis.syntax import start_of, walk
from transpile.engine.survey import Match
from transpile.engine.text import Located
from transpile.rule import Fix

Place = tuple[int, int]
"""Where a site stands in the original source."""


class Unfinished(Exception):
    """The function must be rewritten again, with the site at `place` left alone."""

    def __init__(self, place: Place, reason: str) -> None:
        self.place, self.reason = place, reason


@dataclass
class Entry:
    match: Match
    origin: Located
    caveats: list[str] = field(default_factory=list)
    """Those of the repairs that finished it. They are reported as one."""


class Ledger:
    """All nodes here are twins, which outlast the rounds."""

    def __init__(self) -> None:
        self.entries: dict[Place, Entry] = {}
        self._places: dict[ast.AST, Place] = {}
        self._tests: set[ast.AST] = set()

    def place_of(self, node: ast.AST) -> Place:
        """A site that a lowering made counts as the one that it came from."""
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
        self.entries.setdefault(place, Entry(match, origin))
        self._tests.update(tests)
        new = [node.test for node in written if isinstance(node, ast.If | ast.While)]
        for test in [*tests, *new]:
            self._places.setdefault(test, place)

    def check(self, function: ast.AST, refusals: Mapping[ast.AST, str | None]) -> None:
        """`refusals` is in the order in which the sites end: the first is the cause of the rest."""
        for node, reason in refusals.items():
            if (place := self._place(node)) and reason:
                raise Unfinished(place, reason)
        for node in walk(function):
            if (place := self._place(node)) and getattr(node, "test", None) in self._tests:
                raise Unfinished(place, "a rule that would finish the repair is ignored here")


def moved(fix: Fix, nodes: Mapping[ast.AST, Any]) -> Fix:
    """`fix`, with each node of an earlier parse exchanged for the one in `nodes`."""
    code = copy.copy(fix.code)
    code._holes = {
        name: nodes[hole] if isinstance(hole, ast.AST) else [nodes[part] for part in hole]
        for name, hole in code._holes.items()
    }
    return replace(fix, code=code, through=fix.through and nodes[fix.through])


def statements_in(function: ast.AST) -> Iterator[ast.AST]:
    return (node for node in walk(function, stop=ast.expr) if isinstance(node, ast.stmt))
