"""Which statements a line of a traceback speaks of."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from transpile.analysis.python.syntax import (
    Function,
    always_leaves,
    contains_return,
    loop_jumps,
    statements_in,
    walk,
)
from transpile.analysis.python.text import first_line, last_line


def header_lines(statement: ast.stmt) -> range:
    """The lines of a simple statement, or those of a compound one that come before its body."""
    if isinstance(statement, ast.Match):
        return range(statement.lineno, last_line(statement.subject) + 1)
    body = getattr(statement, "body", None)
    last = max(body[0].lineno - 1, statement.lineno) if body else last_line(statement)
    return range(first_line(statement), last + 1)


def own_expressions(statement: ast.stmt) -> list[ast.expr]:
    """The expressions of a statement, less those of the statements in it."""
    parts = (child for child in ast.iter_child_nodes(statement) if not isinstance(child, ast.stmt))
    return [node for node in walk(parts, stop=ast.stmt) if isinstance(node, ast.expr)]


def statements_at(function: Function, line: int) -> list[ast.stmt]:
    """Those whose header covers `line`, in `function` and in the functions nested in it."""
    body = function.body if function.lineno <= line <= last_line(function) else []
    return [statement for statement in statements_in(body) if line in header_lines(statement)]


def whole_statements(function: Function, lines: Iterable[int]) -> frozenset[int]:
    """`lines`, with the other lines of the same statements."""
    statements = (statement for line in lines for statement in statements_at(function, line))
    return frozenset(line for statement in statements for line in header_lines(statement))


def failing_arm(node: ast.If, parent: ast.AST) -> list[ast.stmt]:
    """The one arm that ends in `raise`, if any. After an early return, that is what follows."""
    fields = (value for _, value in ast.iter_fields(parent))
    block = next(value for value in fields if isinstance(value, list) and node in value)
    following = block[block.index(node) + 1 :][:1] if always_leaves(node.body) else []
    arms = (node.body, node.orelse or following)
    failing = [arm for arm in arms if arm and isinstance(arm[-1], ast.Raise)]
    return failing[0] if len(failing) == 1 else []


def deciding_parts(site: ast.AST, parent: ast.AST) -> Iterator[ast.AST]:
    """Where a break of `site` may be reported, before its repair or after.

    A loop is the site of its exits, and a repaired check stands at its `raise`.
    """
    yield site
    if isinstance(site, ast.If | ast.While):
        yield from walk(site.test)
    if isinstance(site, ast.If):
        yield from failing_arm(site, parent)[-1:]
    if isinstance(site, ast.For | ast.While):
        for node in statements_in(site.body, ast.For | ast.While | Function):
            if isinstance(node, ast.If) and (loop_jumps([node]) or contains_return(node)):
                yield node
