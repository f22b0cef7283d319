"""Finds the statement and the conditions at a line of a source file."""

from __future__ import annotations

import ast
import linecache

from transpile.live.sources import quietly

Conditional = ast.If | ast.IfExp | ast.While
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Sources:
    """Parses each file once. One that cannot be read has no statements."""

    def __init__(self) -> None:
        self._nodes: dict[str, list[ast.AST]] = {}

    def header(self, file: str, line: int) -> range:
        """The lines of the statement at `line`, without its body."""
        statements = (node for node in self._nodes_of(file) if isinstance(node, ast.stmt))
        headers = (header for header in map(_header, statements) if line in header)
        return min(headers, key=len, default=range(line, line + 1))

    def conditionals(self, file: str, line: int) -> list[Conditional]:
        """Those whose test is a part of the statement at `line`."""
        header, nodes = self.header(file, line), self._nodes_of(file)
        return [n for n in nodes if isinstance(n, Conditional) and n.test.lineno in header]

    def function(self, file: str, line: int) -> range:
        """The body of the innermost function around `line`."""
        functions = (node for node in self._nodes_of(file) if isinstance(node, _Function))
        bodies = (range(node.body[0].lineno, (node.end_lineno or 0) + 1) for node in functions)
        return min(
            (body for body in bodies if line in body), key=len, default=range(line, line + 1)
        )

    def _nodes_of(self, file: str) -> list[ast.AST]:
        if file not in self._nodes:
            try:
                with quietly():
                    self._nodes[file] = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
            except (SyntaxError, ValueError):
                self._nodes[file] = []
        return self._nodes[file]


def _header(statement: ast.stmt) -> range:
    body = getattr(statement, "body", None)
    last = body[0].lineno - 1 if body else statement.end_lineno or 0
    return range(statement.lineno, max(last, statement.lineno) + 1)
