"""A twin of the tree that is being rewritten, which keeps the positions of the original source.

Each fix is applied twice: to the text, and to the twin. The twin is what the import hook compiles,
and it checks the text, since the two must stay equal in all but their positions.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, cast

from transpile.engine.nodes import copies
from transpile.rule import Code


class Diverged(Exception):
    """The text does not mean what the fixes said."""


def pair(tree: ast.AST, twin: ast.AST) -> dict[ast.AST, Any]:
    """Maps each node of `tree` to its counterpart in `twin`."""
    pairs = {}
    ours: list[Any] = [tree]
    theirs: list[Any] = [twin]
    for node, other in zip(ours, theirs, strict=True):  # both grow on the way
        if type(node) is not type(other):
            raise Diverged
        if isinstance(node, ast.AST):
            pairs[node] = other
            for name in node._fields:
                ours.append(getattr(node, name, None))
                theirs.append(getattr(other, name, None))
        elif type(node) is list and len(node) == len(other):
            ours += node
            theirs += other
        elif node != other:
            raise Diverged
    return pairs


def instantiate(code: Code, twins: dict[ast.AST, Any], position: ast.AST) -> list[ast.stmt]:
    """The statements of `code`. New nodes are placed at `position`; holes keep their own."""
    template = ast.parse(code._text)
    for node in ast.walk(template):
        ast.copy_location(node, position)
        if isinstance(node, ast.stmt):
            mark_as_written(node)
        elif isinstance(node, ast.Attribute) and node.end_lineno != node.lineno:
            # Python places a method call on the line where the method's name ends.
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset + len(node.attr)
    _Filler(code, twins).visit(template)
    return template.body


def replace(parent: ast.AST, old: Sequence[ast.AST], new: Sequence[ast.AST]) -> None:
    """Replaces adjacent children of `parent`."""
    for name, value in ast.iter_fields(parent):
        if value is old[0]:
            setattr(parent, name, new[0])
        elif isinstance(value, list) and old[0] in value:
            index = value.index(old[0])
            value[index : index + len(old)] = new


def note_site(statements: Sequence[ast.stmt], site: ast.stmt) -> None:
    """For new statements that are placed at another line than the site that they stand for."""
    for statement in statements:
        vars(statement)["site_line"] = site.lineno


def site_lines(tree: ast.AST) -> dict[int, int]:
    """From the line of such a statement to the line of its site."""
    moved = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    return {node.lineno: vars(node)["site_line"] for node in moved if "site_line" in vars(node)}


def mark_as_written(statement: ast.stmt) -> None:
    vars(statement)["written_by_rule"] = True


def was_written(statement: ast.stmt) -> bool:
    """Whether a rule wrote or changed this statement of the twin, rather than only moving it."""
    return "written_by_rule" in vars(statement)


class _Filler(ast.NodeTransformer):
    def __init__(self, code: Code, twins: dict[ast.AST, Any]) -> None:
        self._holes, self._twins = code._holes, twins
        self._used: set[ast.AST] = set()

    def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.AST]:
        hole = self._holes.get(node.value.id) if isinstance(node.value, ast.Name) else None
        if isinstance(hole, Sequence):
            return [self._twin(statement) for statement in hole]
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        hole = self._holes.get(node.id)
        return cast(ast.AST, self._twin(hole)) if isinstance(hole, ast.expr) else node

    def _twin(self, node: ast.AST) -> Any:
        twin = self._twins[node]
        if node in self._used:
            return copies(twin)[twin]
        self._used.add(node)
        return twin
