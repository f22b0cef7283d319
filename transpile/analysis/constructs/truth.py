"""Values of which only the truth is used, and values that are sure to be a `bool`."""

from __future__ import annotations

import ast

from transpile.analysis.annotations import Kind
from transpile.analysis.constructs import scalar_reads
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.lift_calls import callee_of, items_of
from transpile.analysis.python.syntax import is_negation, walk

_CONNECTIVES = ("both", "either")
_TESTS = (*_CONNECTIVES, "guard", "holds", "negate", "where")
_GIVE_BOOLS = {"all", "allclose", "any", "bool", "equal", "is_nonzero"}
_GIVE_BOOLS |= {"isfinite", "isinf", "isnan"}


def is_converted(facts: FunctionFacts, value: ast.AST) -> bool:
    """Whether `value` is the argument of `bool`, or an item of that of `any` or `all`."""
    parents, readers = facts.def_use.parents, {"bool"}
    if isinstance(value, ast.expr) and value in items_of(parents[value]):
        value, readers = parents[value], {"all", "any"}
    return callee_of(facts.scope, parents[value]).full_name in readers


def is_only_tested(
    facts: FunctionFacts, value: ast.AST, seen: frozenset[str] = frozenset()
) -> bool:
    """`both` and `either` keep the truth of the result, but not its type."""
    parent = facts.def_use.parents[value]
    match parent:
        case ast.UnaryOp(ast.Not()) | ast.match_case():
            return True
        case ast.BoolOp():
            return is_only_tested(facts, parent, seen)
        case ast.Assign([ast.Name(name)]) if name not in facts.scope.shared:
            reads = (n for n in walk(facts.scope.function) if getattr(n, "id", "") == name)
            return name in seen or all(
                is_only_tested(facts, read, seen | {name})
                for read in reads
                if not isinstance(facts.def_use.parents[read], ast.Assign)
                or isinstance(getattr(read, "ctx", None), ast.Load)
            )
        case ast.comprehension(ifs=tests) if value in tests:
            return True
        case ast.Lambda():
            call = facts.def_use.arms.get(parent)
            is_operand = facts.scope.runtime_function(call) in _CONNECTIVES
            return call is not None and is_operand and is_only_tested(facts, call, seen)
        case ast.Call(args=[first, *_]) if first is value:
            if facts.scope.runtime_function(parent) in _TESTS:
                return True
            if facts.scope.runtime_function(parent) == "ahead":
                return is_only_tested(facts, parent, seen)
    return getattr(parent, "test", None) is value or is_converted(facts, value)


def is_bool(facts: FunctionFacts, expr: ast.expr) -> bool:
    if isinstance(expr, ast.BoolOp):
        return all(is_bool(facts, value) for value in expr.values)
    if isinstance(expr, ast.Call):
        callee = callee_of(facts.scope, expr)
        is_known = callee.is_torch or bool(callee.full_name)
        return is_known and callee.name in _GIVE_BOOLS and facts.kinds.of(expr) is Kind.SCALAR
    if isinstance(expr, ast.Compare) and isinstance(expr.ops[0], ast.Is | ast.IsNot):
        return len(expr.ops) == 1
    return is_negation(expr) or (
        isinstance(expr, ast.Compare)
        and all(_is_number(facts, e) for e in (expr.left, *expr.comparators))
    )


def _is_number(facts: FunctionFacts, expr: ast.expr) -> bool:
    return isinstance(expr, ast.Constant) or scalar_reads.reads_tensor(facts, expr)
