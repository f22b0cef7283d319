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

from transpile.rule import BreakKind, Code, Fix, Kind, MayBeTensor, Rule, Site, syntax, truth

from .shared import conditions, messages, names, never_compiled, scalars, values


def split(site: Site[Any], node: ast.AST) -> tuple[list[ast.expr], list[ast.expr]]:
    """The leading static operands, which stay as they are, and the others."""
    operands = node.values if isinstance(node, ast.BoolOp) else []
    varying = (i for i, value in enumerate(operands) if site.depends_on_tensor(value))
    index = next(varying, len(operands))
    return operands[:index], operands[index:]


def asks_for_truth(site: Site[Any], node: ast.AST) -> bool:
    """Python hands on the last operand of `and` or `or` without a look at it."""
    if isinstance(node, ast.UnaryOp):
        return syntax.is_negation(node) and site.depends_on_tensor(node)
    return len(split(site, node)[1]) > 1


def may_ask_a_tensor(node: ast.BoolOp | ast.UnaryOp, may_be_tensor: MayBeTensor) -> bool:
    is_logic = isinstance(node, ast.BoolOp) or syntax.is_negation(node)
    return is_logic and may_be_tensor(node)


def pattern(site: Site[Any]) -> bool:
    parent, last = site.parent, site.node
    if not site.depends_on_tensor(site.node):
        return False
    if values.is_only_tested(site):
        while isinstance(last, ast.BoolOp) and not asks_for_truth(site, last):
            last = last.values[-1]
        # The test of a statement belongs to that statement's rule.
        is_site = isinstance(parent, ast.Assign) or values.is_converted(site)
    else:
        is_site = not asks_for_truth(site, parent) or picks_a_tensor(site)
    is_site = is_site and asks_for_truth(site, last)
    return is_site and not messages.is_in_message(site)


def picks_a_tensor(site: Site[Any]) -> bool:
    operands = split(site, site.node)[1]
    return bool(operands) and all(
        site.is_tensor(operand) and not syntax.is_negation(operand) for operand in operands
    )


def picks_a_number(site: Site[Any]) -> bool:
    """A tensor of no dimensions can stand beside a number, as in `x.max() or 1.0`."""
    operands = split(site, site.node)[1]
    tensors = [value for value in operands if site.kind(value) in (Kind.LIKELY, Kind.TENSOR)]
    if not tensors:
        return bool(operands)
    numbers = all(syntax.is_literal_number(value) for value in operands if value not in tensors)
    return numbers and all(site.has_no_dimensions(t) and not syntax.is_negation(t) for t in tensors)


def gives_a_bool(site: Site[Any]) -> bool:
    operands = split(site, site.node)[1] or [site.node]
    return all(values.is_bool(site, value) for value in operands)


def obstacle(site: Site[Any]) -> str | None:
    if values.is_only_tested(site):
        return conditions.can_be_traced(site, site.node) or truth_can_stand_in(site)
    if reason := scalars.is_not_compared_with_is(site, "the result"):
        return reason
    if gives_a_bool(site):
        return conditions.can_be_traced(site, site.node) or names.hidden_builtin(site, "bool")
    if picks_a_tensor(site) or picks_a_number(site):
        return operands_can_move(site)
    return "the result is a tensor on one side only, and is used for more than its truth"


def truth_can_stand_in(site: Site[Any]) -> str | None:
    name = values.written_later(site, syntax.operands_of(site.node))
    return name and f"`{name}` is written in place later, and the result may be that tensor"


def tests_can_be_repaired(site: Site[Any]) -> str | None:
    is_test = values.is_only_tested(site)
    return scalars.tests_can_be_repaired(site, "the result") if is_test else None


def operands_can_move(site: Site[Any]) -> str | None:
    _, (first, *rest) = split(site, site.node)
    if site.changes_state(rest):
        return "a later operand has side effects"
    is_nested = any(isinstance(node, syntax.Comprehension) for node in site.ancestors())
    if is_nested and not isinstance(first, ast.Name):
        return "in a comprehension, there is no variable to keep the first operand in"
    if any(isinstance(value, ast.Compare) and value.ops[1:] for value in [first, *rest]):
        return "an operand is a chained comparison"
    named = [first] if isinstance(first, ast.Name) else []
    delayed = conditions.can_be_delayed(site, [*named, *rest], "the expression")
    return delayed or conditions.can_be_traced(site, first)


def replacement(site: Site[Any]) -> Fix:
    node = site.node
    if values.is_only_tested(site):
        return Fix(truth.of(site, node))
    static, operands = split(site, node)
    if gives_a_bool(site):
        test = truth.of(site, ast.BoolOp(node.op, operands) if operands else node)
        call = Code("{rt}.lift(bool)({test})", rt=site.runtime, test=test)
    else:
        call = select(site, *operands)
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
    breaks=BreakKind.BRANCH,
    node=(ast.BoolOp, ast.UnaryOp),
    screen=may_ask_a_tensor,
    pattern=pattern,
    conditions=[obstacle],
    heuristics=[tests_can_be_repaired],
    never_compiled=[never_compiled.in_setup_code],
    replacement=replacement,
    advice="use `&`, `|` and `~` on boolean tensors, or pick a value with `torch.where`",
)
