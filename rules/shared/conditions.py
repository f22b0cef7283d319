"""Tests on tensors: how to recognise one, and whether it can be written for the runtime."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.constructs import scalar_reads
from transpile.analysis.python import uneven_values
from transpile.analysis.python.lift_calls import is_lifted
from transpile.analysis.python.syntax import names_read, operands_of, path_of, walk
from transpile.rule import Code, Kind, MayBeTensor, Reason, Site, truth

NOT_LIFTED = Reason("the condition reads a Python value out of a tensor")


def may_test_a_tensor(node: ast.If | ast.While, may_be_tensor: MayBeTensor) -> bool:
    """The screen for `tests_a_tensor`."""
    return may_be_tensor(node.test)


def tests_a_tensor(site: Site[Any]) -> bool:
    return site.depends_on_tensor(site.node.test)


def test_can_be_traced(site: Site[Any]) -> str | None:
    return can_be_traced(site, site.node.test)


def can_be_traced(site: Site[Any], test: ast.expr) -> str | None:
    operands = operands_of(test)
    for operand in operands:
        if truth.is_chain(site, operand):
            assert isinstance(operand, ast.Compare)
            middle = operand.comparators[:-1]
            is_pure = not (site.changes_state(middle) or site.runs_unseen_code(middle))
            if not is_pure or not all(type(op) in truth.SYMBOLS for op in operand.ops):
                return "splitting the chained comparison would evaluate its middle twice"
    delayed = operands[1:] + [c for c in operands[:1] if truth.is_chain(site, c)]
    return can_be_delayed(site, delayed, "the condition") or _numbers_are_traced(site, operands)


def _numbers_are_traced(site: Site[Any], operands: list[ast.expr]) -> str | None:
    """A read that no rule has lifted is a break, and what it gives is an ordinary Python value."""
    facts = site.facts
    varying = [operand for operand in operands if facts.kinds.of(operand) >= Kind.SCALAR]
    parts = (node for node in walk(varying) if isinstance(node, ast.Call | ast.Compare))
    reads = (part for part in parts if scalar_reads.reads_tensor(facts, part))
    if any(not is_lifted(facts.scope, read) for read in reads):
        return NOT_LIFTED
    is_traced = (site.is_tensor(part) or scalar_reads.is_traced(facts, part) for part in varying)
    if not varying or any(is_traced):
        return None
    # What comes out of a `where` is in the graph, whatever the arms gave it.
    scope = facts.whole.scope
    selected = scope.once(uneven_values.selected) | uneven_values.grown_lists(scope)
    selected |= facts.scope.once(uneven_values.selected)
    return (
        None if all(selected.intersection(map(path_of, _parts(v))) for v in varying) else NOT_LIFTED
    )


def _parts(test: ast.expr) -> list[ast.expr]:
    return [node for node in walk(test) if isinstance(node, ast.Name | ast.Attribute)]


def can_be_delayed(site: Site[Any], parts: list[ast.expr], what: str) -> str | None:
    """The reason why `parts` cannot be moved into a lambda, or None."""
    if not parts:
        return None
    facts = site.facts
    if any(
        isinstance(n, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await) for n in walk(parts)
    ):
        return f"{what} uses `:=`, `yield` or `await`"
    if facts.scope.inspects_itself:
        return "the function inspects its own variables"
    bound = facts.bindings.before[site.statement]
    if unbound := (names_read(parts) & facts.scope.locals_at(site.node)) - bound:
        return f"`{min(unbound)}` may be unbound in {what}"
    return None


def split_narrowing(test: ast.expr, arm: list[ast.stmt]) -> tuple[list[ast.expr], ast.expr]:
    """Takes off a leading `x is not None`, without which type checkers reject `arm` as a lambda."""
    used = {path_of(node.value) for node in walk(arm) if isinstance(node, ast.Attribute)}
    match test:
        case ast.BoolOp(ast.And(), [ast.Compare(ast.Name(name), [ast.IsNot()]) as first, rest]):
            if name in used:
                return [first], rest
    return [], test


def split_static(site: Site[Any], test: ast.expr) -> tuple[list[ast.expr], ast.expr]:
    """The static conditions that lead an `and`, and the rest of it."""
    if not (isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)):
        return [], test
    count = next(i for i, value in enumerate(test.values) if site.depends_on_tensor(value))
    rest = test.values[count:]
    return test.values[:count], rest[0] if len(rest) == 1 else ast.BoolOp(ast.And(), rest)


def under(static: list[ast.expr], statement: Code) -> Code:
    if not static:
        return statement
    return Code("if {test}:\n    {statement}", test=Code.join(" and ", static), statement=statement)
