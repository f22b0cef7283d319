"""A conditional expression on a tensor becomes one `where`.

Before:

    y = x / 2 if x.norm() > 1 else x

After:

    y = _rt.where(x.norm() > 1, lambda: x / 2, lambda: x)
"""

from __future__ import annotations

import ast

from transpile.analysis.constructs.branches import Arm, Branch
from transpile.analysis.python.syntax import names_bound
from transpile.lowering import Lowering, conditional, in_place_of
from transpile.rule import Code, Fix, Rule, Site

from . import _arms, _plain, _select, _tests


def branch_of(site: Site[ast.IfExp]) -> Branch:
    node = site.node
    return Branch(site._facts, node, node.test, Arm(value=node.body), Arm(value=node.orelse))


def as_statement(site: Site[ast.IfExp]) -> Lowering | None:
    """A `:=` in an arm needs a `def`, so the expression first becomes an `if` statement."""
    node, statement = site.node, site._facts.scope.parents[site.node]
    if not names_bound([node.body, node.orelse]):
        return None
    match statement:
        case ast.Assign([ast.Name(name)]):
            head = f"{name} = "
        case ast.Return():
            head = "return "
        case _:
            return None
    then, otherwise = (Code.join("", [head, arm]) for arm in (node.body, node.orelse))
    change = in_place_of([statement], conditional(node.test, [then], [otherwise]))
    return Lowering(changes=[change], tests=[node.test])


def arms_allow_it(site: Site[ast.IfExp]) -> str | None:
    return None if as_statement(site) else _select.arms_allow_it(branch_of(site))


def replacement(site: Site[ast.IfExp]) -> Fix:
    if lowering := as_statement(site):
        return lowering
    branch = branch_of(site)
    _, call = _arms.select(site, branch)
    return Fix(call)


def plain_replacement(site: Site[ast.IfExp]) -> Fix:
    node = site.node
    return Fix(_plain.where(site, node.test, node.body, node.orelse), caveats=_plain.SELECT_CAVEATS)


RULE = Rule(
    name="ternary",
    message="a conditional expression on a tensor can be a select",
    node=ast.IfExp,
    pattern=_tests.tests_a_tensor,
    conditions=[_select.test_can_be_selected, arms_allow_it],
    replacement=replacement,
    plain_conditions=[
        _plain.test_is_plain,
        *_plain.conditions(lambda site: (site.node.body, site.node.orelse)),
    ],
    plain_replacement=plain_replacement,
    advice=_select.ADVICE,
)
