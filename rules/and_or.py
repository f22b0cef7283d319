"""`and`, `or` and `not` on tensors stay in the graph, where their result is kept.

Before:

    is_bad = x.isnan().any() or x.max() > 9
    y = x * 0 if is_bad else x
    z = x.max() or x.min()

After:

    is_bad = _rt.either(x.isnan().any(), lambda: x.max() > 9)
    y = _rt.where(is_bad, lambda: x * 0, lambda: x)
    z = _rt.where((_left := x.max()), lambda: _left, lambda: x.min())

The first form is for a result that is only tested. The last one gives the operand itself.
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.constructs import scalar_reads, truth
from transpile.analysis.constructs.messages import is_in_message
from transpile.analysis.constructs.uses import End
from transpile.analysis.python import side_effects
from transpile.analysis.python.aliasing import later_write
from transpile.analysis.python.syntax import Comprehension, is_literal_number, is_negation
from transpile.analysis.tensors.inference import Kind
from transpile.rule import Code, Fix, Rule, Site

from . import _lift, _names, _tests


def split(site: Site[Any], node: ast.AST) -> tuple[list[ast.expr], list[ast.expr]]:
    """The leading static operands, which stay as they are, and the others."""
    values = node.values if isinstance(node, ast.BoolOp) else []
    varying = (i for i, value in enumerate(values) if _tests.depends_on_tensor(site, value))
    index = next(varying, len(values))
    return values[:index], values[index:]


def asks_for_truth(site: Site[Any], node: ast.AST) -> bool:
    """Python hands on the last operand of `and` or `or` without a look at it."""
    if isinstance(node, ast.UnaryOp):
        return is_negation(node) and _tests.depends_on_tensor(site, node)
    return len(split(site, node)[1]) > 1


def pattern(site: Site[Any]) -> bool:
    node, facts = site.node, site._facts
    if not (_tests.depends_on_tensor(site, node) and facts.may_be_compiled):
        return False
    parent, last = facts.scope.parents[node], node
    if truth.is_only_tested(facts, node):
        while isinstance(last, ast.BoolOp) and not asks_for_truth(site, last):
            last = last.values[-1]
        # The test of a statement belongs to that statement's rule.
        is_site = isinstance(parent, ast.Assign) or truth.is_converted(facts, node)
    else:
        is_site = not asks_for_truth(site, parent) or picks_a_tensor(site)
    is_site = is_site and asks_for_truth(site, last)
    return is_site and not is_in_message(node, facts.scope, facts.kinds.chains)


def picks_a_tensor(site: Site[Any]) -> bool:
    values = split(site, site.node)[1]
    return bool(values) and all(
        site.is_tensor(operand) and not is_negation(operand) for operand in values
    )


def picks_a_number(site: Site[Any]) -> bool:
    """A tensor of no dimensions can stand beside a number, as in `x.max() or 1.0`."""
    facts, values = site._facts, split(site, site.node)[1]
    tensors = [value for value in values if facts.kinds.of(value) in (Kind.LIKELY, Kind.TENSOR)]
    if tensors:
        others = [value for value in values if value not in tensors]
        is_plain = all(map(is_literal_number, others)) and not any(map(is_negation, tensors))
        return is_plain and all(map(facts.ranks.has_no_dimensions, tensors))
    return bool(values)


def gives_a_bool(site: Site[Any]) -> bool:
    values = split(site, site.node)[1] or [site.node]
    return all(truth.is_bool(site._facts, value) for value in values)


def obstacle(site: Site[Any]) -> str | None:
    if truth.is_only_tested(site._facts, site.node):
        return _tests.can_be_traced(site, site.node) or truth_can_stand_in(site)
    uses = scalar_reads.uses_of(site._facts, site.node)
    if any(use.end is End.RETURNED for use in uses):
        uses += scalar_reads.uses_in_callers(site._facts)
    if reason := _lift.first_bad_use("the result", uses, _lift.BY_TRUTH):
        return reason
    if gives_a_bool(site):
        return _tests.can_be_traced(site, site.node) or _names.hidden_builtin(site, "bool")
    if picks_a_tensor(site) or picks_a_number(site):
        return operands_can_move(site)
    return "the result is a tensor on one side only, and is used for more than its truth"


def truth_can_stand_in(site: Site[Any]) -> str | None:
    scope = site._facts.scope
    shared = {
        name for part in _tests.operands_of(site.node) for name in side_effects.may_alias(part)
    }
    if shared and (name := later_write(shared, site.node, scope)):
        return f"`{name}` is written in place later, and the result may be that tensor"
    uses = scalar_reads.uses_of(site._facts, site.node)
    return _lift.tests_can_be_repaired(site, "the result", uses)


def operands_can_move(site: Site[Any]) -> str | None:
    scope, (_, (first, *rest)) = site._facts.scope, split(site, site.node)
    if side_effects.changes_state(rest, scope):
        return "a later operand has side effects"
    is_nested = any(isinstance(node, Comprehension) for node in scope.ancestors(site.node))
    if is_nested and not isinstance(first, ast.Name):
        return "in a comprehension, there is no variable to keep the first operand in"
    if any(isinstance(value, ast.Compare) and value.ops[1:] for value in [first, *rest]):
        return "an operand is a chained comparison"
    named = [first] if isinstance(first, ast.Name) else []
    delayed = _tests.can_be_delayed(site, [*named, *rest], "the expression")
    return delayed or _tests.can_be_traced(site, first)


def replacement(site: Site[Any]) -> Fix:
    node = site.node
    if truth.is_only_tested(site._facts, node):
        return Fix(_tests.traceable(site, node))
    static, values = split(site, node)
    if gives_a_bool(site):
        test = _tests.traceable(site, ast.BoolOp(node.op, values) if values else node)
        call = Code("{rt}.lift(bool)({test})", rt=site.runtime, test=test)
    else:
        call = select(site, *values)
    return Fix(Code.join(word_of(node), [*static, call]))


def word_of(node: ast.BoolOp) -> str:
    return " and " if isinstance(node.op, ast.And) else " or "


def select(site: Site[ast.BoolOp], first: ast.expr, *rest: ast.expr) -> Code:
    if isinstance(first, ast.Name):
        name, test = first.id, Code("{first}", first=first)
    else:
        name = site.fresh_name("_left")
        test = Code("({name} := {first})", name=name, first=first)
    others = Code.join(word_of(site.node), rest)
    arms = [Code("lambda: {others}", others=others), Code(f"lambda: {name}")]
    is_and = isinstance(site.node.op, ast.And)
    arguments = Code.join(", ", [test, *(arms if is_and else arms[::-1])])
    return Code("{rt}.where({arguments})", rt=site.runtime, arguments=arguments)


RULE = Rule(
    name="and-or",
    message="`and`, `or` and `not` on tensors can stay in the graph",
    node=(ast.BoolOp, ast.UnaryOp),
    pattern=pattern,
    conditions=[obstacle],
    replacement=replacement,
    advice="use `&`, `|` and `~` on boolean tensors, or pick a value with `torch.where`",
)
