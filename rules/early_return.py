"""A `return` under a test on a tensor becomes one `where` over the rest of the function.

It also covers an `if` of which both arms return, an arm that returns on some paths only, and an
`if` inside a static one or inside `torch.no_grad()`.

Before:

    if x.sum() == 0:
        return x * 0
    return x / x.sum()

After:

    return _rt.where(x.sum() == 0, lambda: x * 0, lambda: x / x.sum())
"""

from __future__ import annotations

import ast
from collections.abc import Sequence

from transpile.rule import Arm, Branch, BreakKind, Code, Desugaring, Fix, Rule, Site, syntax

from .shared import arms, branches, conditions, guards, jumps, plain, returns


def pattern(site: Site[ast.If]) -> bool:
    is_return = conditions.tests_a_tensor(site) and syntax.contains_return(site.node)
    return is_return and not (jumps.leaves_loop(site, site.node) or guards.failing_arm(site))


def rest_of_block(site: Site[ast.If]) -> list[ast.stmt]:
    """The statements that follow the `if`, unless neither arm gets there."""
    return [] if syntax.always_leaves([site.node]) else site.statements_after()


def branch_of(site: Site[ast.If]) -> Branch | None:
    """None until the `return` stands where the rest of the function follows it."""
    if not returns.is_in_place(site):
        return None
    node, rest = site.node, rest_of_block(site)
    blocks = node.body, node.orelse
    then, otherwise = (Arm([arm] if syntax.always_leaves(arm) else [arm, rest]) for arm in blocks)
    return site.branch(node.test, then, otherwise, is_final=True)


def can_be_brought_in_place(site: Site[ast.If]) -> str | None:
    step = None if returns.is_in_place(site) else returns.desugaring(site.on_trial())
    return step if isinstance(step, str) else None


def brought_in_place(site: Site[ast.If]) -> Desugaring | None:
    step = None if returns.is_in_place(site) else returns.desugaring(site)
    return step if isinstance(step, Desugaring) else None


def fix_for(
    site: Site[ast.If], definitions: list[Code], call: Code, caveats: Sequence[str] = ()
) -> Fix:
    code = Code.join("\n", [*definitions, Code("return {call}", call=call)])
    return Fix(code, through=next(reversed(rest_of_block(site)), None), caveats=caveats)


def replacement(site: Site[ast.If]) -> Fix:
    branch = branch_of(site)
    assert branch
    return fix_for(site, *arms.select(site, branch, branch.test))


def plain_values(site: Site[ast.If]) -> tuple[ast.expr, ast.expr] | None:
    branch = branch_of(site)
    match branch and [arm.statements for arm in branch.arms]:
        case [[ast.Return(ast.expr() as then)], [ast.Return(ast.expr() as otherwise)]]:
            return then, otherwise
    return None


def plain_replacement(site: Site[ast.If]) -> Fix:
    values = plain_values(site)
    assert values
    return fix_for(site, [], plain.where(site, site.node.test, *values), plain.SELECT_CAVEATS)


RULE = Rule(
    name="early-return",
    message="this early return on a tensor can become `torch.where`",
    breaks=BreakKind.BRANCH,
    always_breaks=True,
    node=ast.If,
    screen=conditions.may_test_a_tensor,
    pattern=pattern,
    conditions=[*branches.can_be_selected(branch_of), can_be_brought_in_place],
    heuristics=[branches.is_worth_selecting(branch_of)],
    desugaring=brought_in_place,
    replacement=replacement,
    plain_conditions=[plain.test_is_plain, plain.arms_are_plain(plain_values)],
    plain_replacement=plain_replacement,
    advice=branches.ADVICE,
)
