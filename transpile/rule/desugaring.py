"""Desugaring: a fix that only reshapes control flow, so that other rules can repair it."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field

from transpile.rule.code import Code, Fix

Change = tuple[ast.stmt | ast.expr, Fix]
"""A node of the function, and what takes its place."""


@dataclass(frozen=True, kw_only=True)
class Desugaring(Fix):
    """Turns jumps into plain `if` statements. It is undone unless rules then repair all of those.

    The changes are made in order. Each may name any node that the earlier ones kept or moved.
    """

    code: Code = field(default=Code(""), init=False)
    changes: Sequence[Change]
    tests: Sequence[ast.expr] = ()
    """The tests on tensors that the source had. No `if` may be left on one of them."""


def around(
    statement: ast.stmt, before: Sequence[Code | str] = (), after: Sequence[Code | str] = ()
) -> Change:
    return statement, Fix(Code.join("\n", [*before, [statement], *after]))


def in_place_of(statements: Sequence[ast.stmt], code: Code) -> Change:
    return statements[0], Fix(code, through=statements[-1] if statements[1:] else None)


def conditional(
    test: ast.expr | Code | str,
    body: Sequence[Sequence[ast.stmt] | Code | str],
    orelse: Sequence[Sequence[ast.stmt] | Code | str] = (),
) -> Code:
    """An `if` statement. Empty parts of an arm are left out."""
    then = Code.join("\n", [*filter(None, body)] or ["pass"])
    code = Code("if {test}:\n    {then}", test=test, then=then)
    if parts := [*filter(None, orelse)]:
        return Code("{code}\nelse:\n    {parts}", code=code, parts=Code.join("\n", parts))
    return code
