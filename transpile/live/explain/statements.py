"""Finds the statement and the conditions at a line of a source file."""

from __future__ import annotations

import ast
import linecache

from transpile.analysis.python.source_lines import header_lines
from transpile.analysis.python.syntax import Function
from transpile.analysis.python.text import last_line, parse

Conditional = ast.If | ast.IfExp | ast.While


class Statements:
    """Those of one file. It has none if it cannot be read."""

    def __init__(self, file: str) -> None:
        try:
            self._nodes = list(ast.walk(parse("".join(linecache.getlines(file)))))
        except (SyntaxError, ValueError):
            self._nodes = []

    def header(self, line: int) -> range:
        """The lines of the statement at `line`, without its body."""
        return _innermost(line, [header_lines(n) for n in self._nodes if isinstance(n, ast.stmt)])

    def conditionals(self, line: int) -> list[Conditional]:
        """Those whose test is a part of the statement at `line`."""
        header = self.header(line)
        return [n for n in self._nodes if isinstance(n, Conditional) and n.test.lineno in header]

    def function(self, line: int) -> range:
        """The body of the innermost function around `line`."""
        functions = (node for node in self._nodes if isinstance(node, Function))
        return _innermost(line, [range(f.body[0].lineno, last_line(f) + 1) for f in functions])


def _innermost(line: int, spans: list[range]) -> range:
    return min((span for span in spans if line in span), key=len, default=range(line, line + 1))
