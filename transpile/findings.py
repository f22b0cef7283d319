"""What a rewrite reports."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field

NEVER_COMPILED = "this code seems never to be compiled"


@dataclass(frozen=True, order=True)
class Finding:
    """A possible graph break, at a 1-based line and column of the original source."""

    line: int
    column: int
    rule: str
    message: str
    fixed: bool
    """False when the site was left as it is; the message then gives the reason."""
    advice: str = ""
    """What to change by hand at a site that was left, if the rule can say."""

    @property
    def is_skipped(self) -> bool:
        """Whether the site was left only because of a guess about its function."""
        return self.message.startswith(NEVER_COMPILED)


@dataclass(frozen=True)
class Result:
    """Rewritten source, and what was found in the original."""

    code: str
    findings: tuple[Finding, ...]
    _tree: Callable[[], ast.Module] = field(repr=False, compare=False)
    """Builds the syntax tree of `code`, positioned at the original lines and columns."""


class RewriteError(Exception):
    """The source cannot be rewritten. `line` and `column` count from 1."""

    def __init__(self, cause: str, line: int = 1, column: int = 1) -> None:
        super().__init__(cause, line, column)
        self.cause, self.line, self.column = cause, line, column

    def __str__(self) -> str:
        return f"{self.line}:{self.column} {self.cause}"
