"""A diagnostic (a finding, an unrepaired break or an error), as every output format takes it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Literal

from transpile.codemod.from_report.measured import Left
from transpile.codemod.job import Outcome


@dataclass(frozen=True)
class Note:
    status: Literal["fixable", "fixed", "refused", "left", "error"]
    path: Path
    message: str
    line: int | None = None
    column: int | None = None
    cell: int | None = None
    """In a notebook. The line then counts from the top of the cell."""
    rule: str | None = None
    advice: str = ""

    @property
    def is_repair(self) -> bool:
        return self.status in ("fixable", "fixed")

    @property
    def place(self) -> str:
        cell = None if self.cell is None else f"cell {self.cell}"
        return ":".join(str(p) for p in (self.path, cell, self.line, self.column) if p is not None)

    @property
    def prose(self) -> str:
        """The message and the advice, for a format that has one field for both."""
        status = "" if self.is_repair or self.status == "error" else f"{self.status}: "
        return f"{status}{self.message}" + (f". By hand: {self.advice}" if self.advice else "")


def notes_on(outcome: Outcome, *, applied: bool) -> Iterator[Note]:
    if failure := outcome.failure:
        line, column = failure.position or (None, None)
        yield Note("error", outcome.path, failure.cause, line, column, failure.cell)
    for finding, cell in zip_longest(outcome.findings, outcome.cells):
        yield Note(
            ("fixed" if applied else "fixable") if finding.fixed else "refused",
            outcome.path,
            finding.message,
            finding.line,
            finding.column,
            cell,
            rule=finding.rule,
            advice=finding.advice,
        )
    yield from map(note_on_left, outcome.left)


def note_on_left(left: Left) -> Note:
    return Note("left", left.path, left.reason, left.line)
