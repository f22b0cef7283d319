"""Writes a test without `and`, `or` and `not`, which would read a tensor: `{test:truth}`."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.annotations import Kind
from transpile.analysis.python.syntax import is_negation
from transpile.rule.code import Code
from transpile.rule.site import Site

SYMBOLS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}


def of(site: Site[Any], test: ast.expr) -> Code:
    """An expression with the truth of `test` that never asks a tensor for its own."""
    if not site.depends_on_tensor(test):
        return Code("{test}", test=test)
    if isinstance(test, ast.BoolOp):
        return _connected(site, test.values, isinstance(test.op, ast.And))
    if isinstance(test, ast.UnaryOp) and is_negation(test):
        return negated(site, test.operand)
    if isinstance(test, ast.Compare) and is_chain(site, test):
        return _call(site, "both", links_of(test))
    return Code("{test}", test=test)


def negated(site: Site[Any], test: ast.expr) -> Code:
    return Code("{rt}.negate({test})", rt=site.runtime, test=of(site, test))


def links_of(chain: ast.Compare) -> list[Code]:
    """`a < b` and `b < c`, for `a < b < c`."""
    terms = [chain.left, *chain.comparators]
    return [
        Code("{a} {op} {b}", a=terms[index], op=SYMBOLS[type(op)], b=terms[index + 1])
        for index, op in enumerate(chain.ops)
    ]


def is_chain(site: Site[Any], test: ast.expr) -> bool:
    return isinstance(test, ast.Compare) and len(test.ops) > 1 and site.kind(test) >= Kind.SCALAR


def _connected(site: Site[Any], values: list[ast.expr], is_and: bool) -> Code:
    """Python asks only the left side for its truth, so leading static operands are kept."""
    count = next(index for index, value in enumerate(values) if site.depends_on_tensor(value))
    static, rest = values[:count], [of(site, value) for value in values[count:]]
    last = _call(site, "both" if is_and else "either", rest) if len(rest) > 1 else rest[0]
    if len(rest) == 1 and isinstance(values[-1], ast.BoolOp) and _keeps_keyword(site, values[-1]):
        last = Code("({last})", last=last)
    return Code.join(" and " if is_and else " or ", [*static, last])


def _call(site: Site[Any], function: str, operands: list[Code]) -> Code:
    delayed = [Code("lambda: {operand}", operand=operand) for operand in operands[1:]]
    arguments = Code.join(", ", [operands[0], *delayed])
    return Code("{rt}.{name}({arguments})", rt=site.runtime, name=function, arguments=arguments)


def _keeps_keyword(site: Site[Any], test: ast.BoolOp) -> bool:
    return site.depends_on_tensor(test) and not site.depends_on_tensor(test.values[0])
