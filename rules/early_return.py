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
from dataclasses import replace
from typing import cast

from transpile.analysis.constructs.branches import Arm, Branch
from transpile.analysis.python.syntax import always_leaves, contains_return
from transpile.rule import Code, Fix, Rule, Site

from . import _arms, _guards, _jumps, _plain, _returns, _select, _tests


def rest_of_block(site: Site[ast.If]) -> list[ast.stmt]:
    """The statements that follow the `if`, unless neither arm gets there."""
    return [] if always_leaves([site.node]) else site._facts.scope.statements_after(site.node)


def branch_of(site: Site[ast.If]) -> Branch:
    node, rest = site.node, rest_of_block(site)
    arms = [Arm([arm] if always_leaves(arm) else [arm, rest]) for arm in (node.body, node.orelse)]
    return Branch(site._facts, node, node.test, arms[0], arms[1], is_final=True)


def arms_allow_it(site: Site[ast.If]) -> str | None:
    if _returns.is_in_place(site):
        return _select.arms_allow_it(branch_of(site))
    lowering = _returns.lowering(replace(site, _names_in_use=set()))
    return lowering if isinstance(lowering, str) else None


def fix_for(
    site: Site[ast.If], definitions: list[Code], call: Code, caveats: Sequence[str] = ()
) -> Fix:
    code = Code.join("\n", [*definitions, Code("return {call}", call=call)])
    return Fix(code, through=next(reversed(rest_of_block(site)), None), caveats=caveats)


def replacement(site: Site[ast.If]) -> Fix:
    if not _returns.is_in_place(site):
        return cast(Fix, _returns.lowering(site))
    branch = branch_of(site)
    return fix_for(site, *_arms.select(site, branch))


def plain_values(site: Site[ast.If]) -> tuple[ast.expr, ast.expr] | None:
    if not _returns.is_in_place(site):
        return None
    match [arm.statements for arm in branch_of(site).arms]:
        case [[ast.Return(ast.expr() as then)], [ast.Return(ast.expr() as otherwise)]]:
            return then, otherwise
    return None


def plain_replacement(site: Site[ast.If]) -> Fix:
    values = plain_values(site)
    assert values
    return fix_for(site, [], _plain.where(site, site.node.test, *values), _plain.SELECT_CAVEATS)


RULE = Rule(
    name="early-return",
    message="a return under a test on a tensor can be a select",
    node=ast.If,
    pattern=lambda site: _tests.tests_a_tensor(site)
    and contains_return(site.node)
    and not _jumps.leaves_loop(site, site.node)
    and not _guards.failing_arm(site),
    conditions=[_select.test_can_be_selected, arms_allow_it],
    replacement=replacement,
    plain_conditions=[_plain.test_is_plain, *_plain.conditions(plain_values)],
    plain_replacement=plain_replacement,
    advice=_select.ADVICE,
)
