"""Conditions on tensors: how to recognise one, and how to write it without `and`, `or`, `not`."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.constructs import scalar_reads
from transpile.analysis.python.eager_only import truth_when_compiled
from transpile.analysis.python.lift_calls import is_lifted
from transpile.analysis.python.side_effects import changes_state, runs_unseen_code
from transpile.analysis.python.syntax import is_negation, names_read, path_of, walk
from transpile.analysis.tensors.inference import Kind
from transpile.rule import Code, Site

_UNTRACED = "the condition reads a Python value out of a tensor"
_SYMBOLS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}


def operands_of(test: ast.expr) -> list[ast.expr]:
    """The expressions whose truth `test` asks for."""
    if isinstance(test, ast.BoolOp):
        return [operand for value in test.values for operand in operands_of(value)]
    return operands_of(test.operand) if is_negation(test) else [test]  # type: ignore[attr-defined]


def depends_on_tensor(site: Site[Any], test: ast.expr) -> bool:
    if truth_when_compiled(test, site._facts.scope) is not None:
        return False
    if isinstance(test, ast.BoolOp):
        return any(depends_on_tensor(site, value) for value in test.values)
    if isinstance(test, ast.UnaryOp) and is_negation(test):
        return depends_on_tensor(site, test.operand)
    return site._facts.kinds.of(test) >= Kind.SCALAR and not site._facts.serves_host


def tests_a_tensor(site: Site[Any]) -> bool:
    return depends_on_tensor(site, site.node.test)


def test_can_be_traced(site: Site[Any]) -> str | None:
    return can_be_traced(site, site.node.test)


def can_be_traced(site: Site[Any], test: ast.expr) -> str | None:
    operands = operands_of(test)
    for operand in operands:
        if _is_chain(site, operand):
            assert isinstance(operand, ast.Compare)
            middle, scope = operand.comparators[:-1], site._facts.scope
            is_pure = not (changes_state(middle, scope) or runs_unseen_code(middle, scope))
            if not is_pure or not all(type(op) in _SYMBOLS for op in operand.ops):
                return "splitting the chained comparison would evaluate its middle twice"
    delayed = operands[1:] + [c for c in operands[:1] if _is_chain(site, c)]
    return can_be_delayed(site, delayed, "the condition") or _numbers_are_traced(site, operands)


def _numbers_are_traced(site: Site[Any], operands: list[ast.expr]) -> str | None:
    """A read that no rule has lifted is a break, and what it gives is an ordinary Python value."""
    facts = site._facts
    varying = [operand for operand in operands if facts.kinds.of(operand) >= Kind.SCALAR]
    parts = (node for node in walk(varying) if isinstance(node, ast.Call | ast.Compare))
    reads = (part for part in parts if scalar_reads.reads_tensor(facts, part))
    if any(not is_lifted(facts.scope, read) for read in reads):
        return _UNTRACED
    is_traced = (site.is_tensor(part) or scalar_reads.is_traced(facts, part) for part in varying)
    return None if not varying or any(is_traced) else _UNTRACED


def waits_for_lift(reason: str) -> bool:
    return reason == _UNTRACED


def can_be_delayed(site: Site[Any], parts: list[ast.expr], what: str) -> str | None:
    """The reason why `parts` cannot be moved into a lambda, or None."""
    if not parts:
        return None
    facts = site._facts
    if any(
        isinstance(n, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await) for n in walk(parts)
    ):
        return f"{what} uses `:=`, `yield` or `await`"
    if facts.scope.inspects_itself:
        return "the function inspects its own variables"
    bound = facts.bindings.before[facts.scope.statement_of(site.node)]
    if unbound := (names_read(parts) & facts.scope.locals_at(site.node)) - bound:
        return f"`{min(unbound)}` may be unbound in {what}"
    return None


def traceable(site: Site[Any], test: ast.expr) -> Code:
    """An expression with the truth of `test` that never asks a tensor for its own."""
    if not depends_on_tensor(site, test):
        return Code("{test}", test=test)
    if isinstance(test, ast.BoolOp):
        return _connected(site, test.values, isinstance(test.op, ast.And))
    if isinstance(test, ast.UnaryOp) and is_negation(test):
        return negated(site, test.operand)
    if isinstance(test, ast.Compare) and _is_chain(site, test):
        return _call(site, "both", links_of(test))
    return Code("{test}", test=test)


def negated(site: Site[Any], test: ast.expr) -> Code:
    return Code("{rt}.negate({test})", rt=site.runtime, test=traceable(site, test))


def split_narrowing(test: ast.expr, arm: list[ast.stmt]) -> tuple[list[ast.expr], ast.expr]:
    """Takes off a leading `x is not None`, without which type checkers reject `arm` as a lambda."""
    used = {path_of(node.value) for node in walk(arm) if isinstance(node, ast.Attribute)}
    match test:
        case ast.BoolOp(ast.And(), [ast.Compare(ast.Name(name), [ast.IsNot()]) as first, rest]):
            if name in used:
                return [first], rest
    return [], test


def links_of(chain: ast.Compare) -> list[Code]:
    """`a < b` and `b < c`, for `a < b < c`."""
    terms = [chain.left, *chain.comparators]
    return [
        Code("{a} {op} {b}", a=terms[index], op=_SYMBOLS[type(op)], b=terms[index + 1])
        for index, op in enumerate(chain.ops)
    ]


def _is_chain(site: Site[Any], test: ast.expr) -> bool:
    is_chain = isinstance(test, ast.Compare) and len(test.ops) > 1
    return is_chain and site._facts.kinds.of(test) >= Kind.SCALAR


def _connected(site: Site[Any], values: list[ast.expr], is_and: bool) -> Code:
    """Python asks only the left side for its truth, so leading static operands stay as they are."""
    count = next(index for index, value in enumerate(values) if depends_on_tensor(site, value))
    static, rest = values[:count], [traceable(site, value) for value in values[count:]]
    last = _call(site, "both" if is_and else "either", rest) if len(rest) > 1 else rest[0]
    if len(rest) == 1 and isinstance(values[-1], ast.BoolOp) and _stays_python(site, values[-1]):
        last = Code("({last})", last=last)
    return Code.join(" and " if is_and else " or ", [*static, last])


def _call(site: Site[Any], function: str, operands: list[Code]) -> Code:
    delayed = [Code("lambda: {operand}", operand=operand) for operand in operands[1:]]
    arguments = Code.join(", ", [operands[0], *delayed])
    return Code("{rt}.{name}({arguments})", rt=site.runtime, name=function, arguments=arguments)


def _stays_python(site: Site[Any], test: ast.BoolOp) -> bool:
    return depends_on_tensor(site, test) and not depends_on_tensor(site, test.values[0])
