"""The replacement that a rule proposes: source with holes."""

from __future__ import annotations

import ast
import itertools
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_hole_numbers = itertools.count()


class Code:
    """Python source with `{holes}`, as in `Code("{x} * {x}", x=node)`.

    A hole takes an expression of the source, a run of its statements, other `Code`, or text.
    What comes from the source keeps its spelling, comments and line numbers, and gains
    parentheses where it needs them. Other `Code` and text are pasted in as they are.
    """

    def __init__(self, template: str, /, **holes: ast.expr | Sequence[ast.stmt] | Code | str):
        self._holes: dict[str, ast.expr | Sequence[ast.stmt]] = {}
        self._text = ""
        for literal, name, _, _ in string.Formatter().parse(template):
            self._text += literal
            if name is not None:
                self._fill(holes[name])

    def _fill(self, value: ast.expr | Sequence[ast.stmt] | Code | str) -> None:
        if isinstance(value, Code):
            self._holes.update(value._holes)
            text = value._text
        elif isinstance(value, str):
            text = value
        else:
            text = f"_hole{next(_hole_numbers)}_"
            self._holes[text] = value
        line = self._text.rpartition("\n")[2]
        indent = line[: len(line) - len(line.lstrip())]
        self._text += text.replace("\n", "\n" + indent)

    @classmethod
    def join(
        cls, separator: str, parts: Iterable[ast.expr | Sequence[ast.stmt] | Code | str]
    ) -> Code:
        holes = {f"part{index}": part for index, part in enumerate(parts)}
        return cls(separator.join(f"{{{name}}}" for name in holes), **holes)


@dataclass(frozen=True)
class Fix:
    """What stands in place of a site."""

    code: Code
    through: ast.stmt | None = None
    """A later statement of the same block. Everything up to it is replaced too."""
    line_of: ast.AST | None = None
    """Where tracebacks place the new code under the import hook. By default, at the site."""
    caveats: Sequence[str] = ()
    """What a plain form assumes, since no runtime checks it. The finding names these."""
    part: ast.expr | None = None
    """For a last resort: the expression that `code` replaces. None if the site needs no edit."""
