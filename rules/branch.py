"""An `if` on a tensor becomes one `where`.

It covers arms that assign, store, check or log, `elif` chains, and an `if` with no `else`.

Before:

    if x.sum() > 0:
        z = x + y
    else:
        z = x * y

After:

    z = _rt.where(x.sum() > 0, lambda: x + y, lambda: x * y)

A longer arm becomes a local function that returns what later code reads.
"""

from __future__ import annotations

import ast

from transpile.analysis.constructs.branches import Arm, Branch
from transpile.analysis.heuristics import mismatches
from transpile.analysis.python.syntax import contains_return
from transpile.rule import Code, Fix, Rule, Site

from . import _arms, _guards, _jumps, _plain, _reductions, _select, _tests


def branch_of(site: Site[ast.If]) -> Branch:
    node = site.node
    return Branch(site._facts, node, node.test, Arm([node.body]), Arm([node.orelse]))


def shapes_can_agree(site: Site[ast.If]) -> str | None:
    branch = branch_of(site)
    reason = mismatches.cut_in_one_arm(branch)
    return None if reason and _reductions.moved_into_arms(site, branch) else reason


def replacement(site: Site[ast.If]) -> Fix:
    branch = branch_of(site)
    if lowering := _reductions.moved_into_arms(site, branch):
        return lowering
    definitions, call = _arms.select(site, branch)
    node = site.node
    static, test = _tests.split_narrowing(
        node.test, [] if definitions or node.orelse else node.body
    )
    if static:
        _, call = _arms.select(site, Branch(site._facts, node, test, *branch.arms))
    if branch.outputs:
        call = Code("{names} = {call}", names=", ".join(branch.outputs), call=call)
    return Fix(Code.join("\n", [*definitions, _plain.under(static, call)]))


def plain_values(site: Site[ast.If]) -> tuple[ast.expr, ast.expr] | None:
    match site.node.body, site.node.orelse:
        case [ast.Assign([ast.Name(name)], then)], [ast.Assign([ast.Name(same)], otherwise)]:
            return (then, otherwise) if name == same else None
        case [ast.Assign([ast.Name(name)], then)], [] if branch_of(site).outputs:
            return then, ast.Name(name, ast.Load())
    return None


def plain_test(site: Site[ast.If]) -> tuple[list[ast.expr], ast.expr]:
    test = site.node.test
    return ([], test) if site.node.orelse else _plain.split_static(site, test)


def plain_replacement(site: Site[ast.If]) -> Fix:
    (name,), values = branch_of(site).assigned, plain_values(site)
    assert values
    static, test = plain_test(site)
    call = _plain.where(site, test, values[0], values[1] if site.node.orelse else name)
    statement = Code("{name} = {call}", name=name, call=call)
    return Fix(_plain.under(static, statement), caveats=_plain.SELECT_CAVEATS)


RULE = Rule(
    name="branch",
    message="a branch on a tensor can be a select",
    node=ast.If,
    pattern=lambda site: _tests.tests_a_tensor(site)
    and not contains_return(site.node)
    and not _jumps.leaves_loop(site, site.node)
    and not _guards.failing_arm(site),
    conditions=[*_select.conditions(branch_of), shapes_can_agree],
    replacement=replacement,
    plain_conditions=[
        lambda site: _plain.test_is_plain(site, plain_test(site)[1]),
        *_plain.conditions(plain_values),
    ],
    plain_replacement=plain_replacement,
    advice=_select.ADVICE,
)
