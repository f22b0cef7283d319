"""Statements that are the same but for one tensor."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from transpile.analysis.python.side_effects import stored_attribute
from transpile.analysis.python.syntax import arguments_of, is_plain_read, path_of, same_code


@dataclass(frozen=True)
class Twins:
    statement: ast.stmt
    """The first of the two."""
    values: tuple[ast.expr, ast.expr]
    """The one place where they differ."""
    call: ast.Call | None
    """The call that takes the value. None if the statement stores it."""
    read_first: list[ast.expr]
    """What the statement evaluates ahead of the value."""
    shared: list[ast.expr]

    @property
    def stored(self) -> str:
        """The attribute or variable that the statement sets, if that shows."""
        return (stored_attribute(self.call) if self.call else path_of(self.shared[0])) or ""


def twins_of(first: ast.stmt, second: ast.stmt) -> Twins | None:
    match first, second:
        case ast.Expr(ast.Call() as a), ast.Expr(ast.Call() as b):
            return _calls(first, a, b, [])
        case ast.Return(ast.Call() as a), ast.Return(ast.Call() as b):
            return _calls(first, a, b, [])
        case ast.Assign([target], one), ast.Assign([same], other) if same_code(target, same):
            if isinstance(target, ast.Attribute | ast.Subscript):
                return Twins(first, (one, other), None, [], [target])
            if isinstance(one, ast.Call) and isinstance(other, ast.Call):
                return _calls(first, one, other, [target])
        case ast.AugAssign(target, op, one), ast.AugAssign(same, same_op, other):
            if same_code(target, same) and same_code(op, same_op):
                return Twins(first, (one, other), None, [target], [target])
    return None


def _calls(statement: ast.stmt, a: ast.Call, b: ast.Call, targets: list[ast.expr]) -> Twins | None:
    if not (is_plain_read(a.func) and same_code(a.func, b.func) and len(a.args) == len(b.args)):
        return None
    if [keyword.arg for keyword in a.keywords] != [keyword.arg for keyword in b.keywords]:
        return None
    ours = arguments_of(a)
    different = [pair for pair in zip(ours, arguments_of(b), strict=True) if not same_code(*pair)]
    unpacked = [keyword.value for keyword in a.keywords if keyword.arg is None]
    if len(different) != 1 or different[0][0] in unpacked:
        return None
    if any(isinstance(value, ast.Starred) for value in different[0]):
        return None
    index = ours.index(different[0][0])
    shared = [a.func, *ours[:index], *ours[index + 1 :], *targets]
    return Twins(statement, different[0], a, [a.func, *ours[:index]], shared)
