"""An `if` on a tensor becomes one `where`.

It covers arms that assign, store, check or log, `elif` chains, and an `if` with no `else`.

Before:

    if x.sum() > 0:
        z = x + y
    else:
        z = x * y

After:

    z = _rt.where(x.sum() > 0, lambda: x + y, lambda: x * y)

A longer arm becomes a local function that returns what later code reads. With no `else`, it goes
to `when` or, for `if not ...`, to `unless`.
"""

from __future__ import annotations

import ast

from transpile.rule import Arm, Branch, BreakKind, Code, Desugaring, Fix, Rule, Site, around, syntax

from .shared import arms, branches, conditions, guards, jumps, plain, reductions


def pattern(site: Site[ast.If]) -> bool:
    return conditions.tests_a_tensor(site) and not (
        syntax.contains_return(site.node)
        or jumps.leaves_loop(site, site.node)
        or guards.failing_arm(site)
    )


def branch_of(site: Site[ast.If]) -> Branch:
    return site.branch(site.node.test, Arm([site.node.body]), Arm([site.node.orelse]))


def with_reduction(site: Site[ast.If]) -> Desugaring | None:
    return reductions.moved_into_arms(site, branch_of(site))


def with_declaration(site: Site[ast.If]) -> Desugaring | None:
    """A name that only some paths bind is declared, so that the arms can assign it in place."""
    branch = branch_of(site)
    if site.guess(lambda _: "type checkers would object") or not (name := branch.undeclared()):
        return None
    first = next(one for one in (site.node, *site.ancestors()) if one in site.function.body)
    assert isinstance(first, ast.stmt)
    return Desugaring(changes=[around(first, before=[f"{name}: object"])], tests=[site.node.test])


def shapes_may_agree(site: Site[ast.If]) -> str | None:
    reason = branches.shapes_may_agree(branch_of(site))
    return None if reason and with_reduction(site) else reason


def split_test(site: Site[ast.If]) -> tuple[list[ast.expr], ast.expr]:
    """With no `else`, the Python conditions that lead an `and` remain an `if`."""
    test = site.node.test
    return ([], test) if site.node.orelse else conditions.split_static(site, test)


def replacement(site: Site[ast.If]) -> Fix:
    branch, (static, test) = branch_of(site), split_test(site)
    definitions, call = arms.select(site, branch, test)
    if branch.outputs:
        call = Code("{names} = {call}", names=", ".join(branch.outputs), call=call)
    gap = [""] if static and definitions else []  # as black has above a `def`
    return Fix(conditions.under(static, Code.join("\n", [*gap, *definitions, call])))


def plain_values(site: Site[ast.If]) -> tuple[ast.expr, ast.expr] | None:
    match site.node.body, site.node.orelse:
        case [ast.Assign([ast.Name(name)], then)], [ast.Assign([ast.Name(same)], otherwise)]:
            return (then, otherwise) if name == same else None
        case [ast.Assign([ast.Name(name)], then)], [] if branch_of(site).outputs:
            return then, ast.Name(name, ast.Load())
    return None


def plain_replacement(site: Site[ast.If]) -> Fix:
    (name,), values = branch_of(site).assigned, plain_values(site)
    assert values
    static, test = split_test(site)
    call = plain.where(site, test, values[0], values[1] if site.node.orelse else name)
    statement = Code("{name} = {call}", name=name, call=call)
    return Fix(conditions.under(static, statement), caveats=plain.SELECT_CAVEATS)


RULE = Rule(
    name="branch",
    message="this branch on a tensor can become `torch.where`",
    breaks=BreakKind.BRANCH,
    always_breaks=True,
    node=ast.If,
    screen=conditions.may_test_a_tensor,
    pattern=pattern,
    conditions=branches.can_be_selected(
        lambda site: None if with_declaration(site) else branch_of(site)
    ),
    heuristics=[branches.is_worth_selecting(branch_of), shapes_may_agree],
    desugaring=lambda site: with_declaration(site) or with_reduction(site),
    replacement=replacement,
    plain_conditions=[
        lambda site: plain.test_is_plain(site, split_test(site)[1]),
        plain.arms_are_plain(plain_values),
    ],
    plain_replacement=plain_replacement,
    advice=branches.ADVICE,
)
