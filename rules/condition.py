"""`and`, `or` and `not` on tensors stay in the graph, where the result is kept for a later test.

Before:

    is_bad = x.isnan().any() or x.max() > 9
    y = x * 0 if is_bad else x

After:

    is_bad = _rt.either(x.isnan().any(), lambda: x.max() > 9)
    y = _rt.where(is_bad, lambda: x * 0, lambda: x)

A helper may also return the result, if that is sure to be a `bool`.
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis import effects, numbers
from transpile.analysis.kinds import Kind
from transpile.analysis.lifts import callee_of, items_of
from transpile.analysis.messages import is_in_message
from transpile.analysis.syntax import names_read, walk
from transpile.rule import Code, Fix, Reason, Rule, Site

from . import _lift, _tests

_CONNECTIVES = ("both", "either")
_TESTS = (*_CONNECTIVES, "guard", "holds", "negate", "where")
_TESTS_FOR_NAN = ("isfinite", "isinf", "isnan")
_GIVE_BOOLS = {"all", "allclose", "any", "bool", "equal", "is_nonzero", *_TESTS_FOR_NAN}


def asks_for_truth(site: Site[Any], node: ast.expr) -> bool:
    """Python hands on the last operand of `and` or `or` without a look at it."""
    if isinstance(node, ast.BoolOp):
        *asked, last = node.values
        return any(_tests.depends_on_tensor(site, e) for e in asked) or asks_for_truth(site, last)
    return _tests.is_negation(node) and _tests.depends_on_tensor(site, node)


def pattern(site: Site[Any]) -> bool:
    facts = site._facts
    parent = facts.scope.parents[site.node]
    return (
        asks_for_truth(site, site.node)
        and (isinstance(parent, ast.Assign | ast.Return) or _only_truth_is_read(site, site.node))
        and facts.may_be_compiled
        and not is_in_message(site.node, facts.scope, facts.kinds.chains)
    )


def _only_truth_is_read(site: Site[Any], value: ast.AST) -> bool:
    """Whether `value` is the argument of `bool`, or an item of that of `any` or `all`."""
    parents, readers = site._facts.kinds.chains.parents, {"bool"}
    if isinstance(value, ast.expr) and value in items_of(parents[value]):
        value, readers = parents[value], {"all", "any"}
    call = parents[value]
    return isinstance(call, ast.Call) and callee_of(site._facts.scope, call).full_name in readers


def is_only_tested(site: Site[Any], value: ast.AST, seen: frozenset[str] = frozenset()) -> bool:
    """`both` and `either` keep the truth of the result, but not its type."""
    facts = site._facts
    parent = facts.kinds.chains.parents[value]
    match parent:
        case ast.UnaryOp(ast.Not()):
            return True
        case ast.BoolOp():
            return is_only_tested(site, parent, seen)
        case ast.Assign([ast.Name(name)]) if name not in facts.scope.shared:
            reads = (n for n in walk(facts.scope.function) if getattr(n, "id", "") == name)
            return name in seen or all(
                is_only_tested(site, read, seen | {name})
                for read in reads
                if not isinstance(facts.kinds.chains.parents[read], ast.Assign)
                or isinstance(getattr(read, "ctx", None), ast.Load)
            )
        case ast.Lambda():
            call = facts.kinds.chains.arms.get(parent)
            is_operand = facts.scope.runtime_function(call) in _CONNECTIVES
            return call is not None and is_operand and is_only_tested(site, call, seen)
        case ast.Call(args=[first, *_]) if first is value:
            if facts.scope.runtime_function(parent) in _TESTS:
                return True
    return getattr(parent, "test", None) is value or _only_truth_is_read(site, value)


def is_bool(site: Site[Any], expr: ast.expr) -> bool:
    if isinstance(expr, ast.BoolOp):
        return all(is_bool(site, value) for value in expr.values)
    facts = site._facts
    if isinstance(expr, ast.Call):
        callee = callee_of(facts.scope, expr)
        is_known = callee.is_torch or bool(callee.full_name)
        return is_known and callee.name in _GIVE_BOOLS and facts.kinds.of(expr) is Kind.SCALAR
    if isinstance(expr, ast.Compare) and isinstance(expr.ops[0], ast.Is | ast.IsNot):
        return len(expr.ops) == 1
    return _tests.is_negation(expr) or (
        isinstance(expr, ast.Compare)
        and all(_is_number(site, e) for e in (expr.left, *expr.comparators))
    )


def _is_number(site: Site[Any], expr: ast.expr) -> bool:
    return isinstance(expr, ast.Constant) or numbers.reads_tensor(site._facts, expr)


def is_test_for_nan(site: Site[Any]) -> bool:
    """`x.isnan().any() or x.isinf().any()`, whose second part is harmless to run in any case."""
    for operand in getattr(site.node, "values", [site.node]):
        for names in (("any", "all"), _TESTS_FOR_NAN):
            callee = (
                callee_of(site._facts.scope, operand) if isinstance(operand, ast.Call) else None
            )
            if not (
                callee and callee.is_torch and callee.name in names and len(callee.inputs) == 1
            ):
                return False
            operand = callee.inputs[0]
        if not isinstance(operand, ast.Name) or operand.id not in names_read(site.node.values[0]):
            return False
    return True


def keeps_its_value(site: Site[Any]) -> str | None:
    facts = site._facts
    if is_only_tested(site, site.node):
        written = set().union(
            *(effects.written_in_place(n, facts.scope) for n in facts.scope.nodes)
        )
        shared = {
            name for part in _tests.operands_of(site.node) for name in effects.may_alias(part)
        }
        if shared & written:
            return (
                f"`{min(shared & written)}` is written in place, and the result may be that tensor"
            )
        uses = numbers.uses_of(facts, site.node)
        return _lift.tests_can_be_repaired(site, "the result", uses)
    if is_bool(site, site.node) or is_test_for_nan(site):
        return None
    return Reason(
        "the result is used for more than its truth", "use `&`, `|` and `~` on boolean tensors"
    )


def replacement(site: Site[Any]) -> Fix:
    node = site.node
    if is_only_tested(site, node):
        return Fix(_tests.traceable(site, node))
    if is_test_for_nan(site):
        return Fix(Code.join(" & " if isinstance(node.op, ast.And) else " | ", node.values))
    return Fix(Code("{rt}.lift(bool)({test})", rt=site.runtime, test=_tests.traceable(site, node)))


RULE = Rule(
    name="condition",
    message="`and`, `or` and `not` on tensors can stay in the graph",
    node=(ast.BoolOp, ast.UnaryOp),
    pattern=pattern,
    conditions=[lambda site: _tests.can_be_traced(site, site.node), keeps_its_value],
    replacement=replacement,
)
