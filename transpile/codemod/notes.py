"""A diagnostic (a finding, an unrepaired break or an error), as every output format takes it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from transpile.findings import Finding


@dataclass(frozen=True)
class Note:
    status: Literal["fixable", "fixed", "refused", "left", "error"]
    """`left` is for a break in a report that no rule was asked about."""
    path: Path
    message: str
    line: int | None = None
    column: int | None = None
    cell: int | None = None
    """In a notebook. The line then counts from the top of the cell."""
    rule: str | None = None
    advice: str = ""
    is_skipped: bool = False

    @classmethod
    def on(cls, path: Path, finding: Finding) -> Note:
        return cls(
            "fixable" if finding.fixed else "refused",
            path,
            finding.message,
            finding.line,
            finding.column,
            rule=finding.rule,
            advice=finding.advice,
            is_skipped=finding.is_skipped,
        )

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
