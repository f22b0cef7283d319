"""`a and b` or `a or b` on tensors becomes a `where`, if the value itself is used.

Before:

    return x.max() > 9 or x.min() < 0

After:

    return _rt.where((_left := x.max() > 9), lambda: _left, lambda: x.min() < 0)

The `condition` rule has a shorter form for a result that is only tested.
"""

from __future__ import annotations

import ast

from transpile.analysis import effects
from transpile.analysis.messages import is_in_message
from transpile.analysis.syntax import Comprehension
from transpile.rule import Code, Fix, Rule, Site

from . import _tests
from .condition import is_only_tested


def split(site: Site[ast.BoolOp]) -> tuple[list[ast.expr], list[ast.expr]]:
    """The leading static operands, which stay as they are, and the others."""
    values = site.node.values
    varying = (i for i, value in enumerate(values) if _tests.depends_on_tensor(site, value))
    index = next(varying, len(values))
    return values[:index], values[index:]


def pattern(site: Site[ast.BoolOp]) -> bool:
    facts, (_, values) = site._facts, split(site)
    parent = facts.scope.parents[site.node]
    return (
        len(values) > 1
        and all(site.is_tensor(value) and not _tests.is_negation(value) for value in values)
        and not isinstance(parent, ast.comprehension | ast.match_case)
        and not is_only_tested(site, site.node)
        and facts.may_be_compiled
        and not is_in_message(site.node, facts.scope, facts.kinds.chains)
    )


def operands_can_move(site: Site[ast.BoolOp]) -> str | None:
    scope, (_, (first, *rest)) = site._facts.scope, split(site)
    if effects.changes_state(rest, scope):
        return "a later operand has side effects"
    is_nested = any(isinstance(node, Comprehension) for node in scope.ancestors(site.node))
    if is_nested and not isinstance(first, ast.Name):
        return "in a comprehension, there is no variable to keep the first operand in"
    named = [first] if isinstance(first, ast.Name) else []
    return _tests.can_be_delayed(site, [*named, *rest], "the expression")


def replacement(site: Site[ast.BoolOp]) -> Fix:
    static, (first, *rest) = split(site)
    is_and = isinstance(site.node.op, ast.And)
    word = " and " if is_and else " or "
    if isinstance(first, ast.Name):
        name, test = first.id, Code("{first}", first=first)
    else:
        name = site.fresh_name("_left")
        test = Code("({name} := {first})", name=name, first=first)
    arms = [Code("lambda: {rest}", rest=Code.join(word, rest)), Code(f"lambda: {name}")]
    arguments = Code.join(", ", [test, *(arms if is_and else arms[::-1])])
    call = Code("{rt}.where({arguments})", rt=site.runtime, arguments=arguments)
    return Fix(Code.join(word, [*static, call]))


RULE = Rule(
    name="and-or",
    message="`and` or `or` on tensors can be a select",
    node=ast.BoolOp,
    priority=-1,
    pattern=pattern,
    conditions=[operands_can_move],
    replacement=replacement,
    advice="use `&` and `|` on boolean tensors",
)
