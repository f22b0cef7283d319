"""A conditional expression on a tensor becomes one `where`.

Before:

    y = x / 2 if x.norm() > 1 else x

After:

    y = _rt.where(x.norm() > 1, lambda: x / 2, lambda: x)
"""

from __future__ import annotations

import ast

from transpile.analysis.branches import Arm, Branch
from transpile.rule import Fix, Rule, Site

from . import _plain, _select, _tests


def branch_of(site: Site[ast.IfExp]) -> Branch:
    node = site.node
    return Branch(site._facts, node, node.test, Arm(value=node.body), Arm(value=node.orelse))


def replacement(site: Site[ast.IfExp]) -> Fix:
    branch = branch_of(site)
    _, call = _select.select(site, branch)
    return Fix(call, caveats=_select.caveats(branch))


def plain_replacement(site: Site[ast.IfExp]) -> Fix:
    node = site.node
    return Fix(_plain.where(site, node.test, node.body, node.orelse), caveats=_plain.SELECT_CAVEATS)


RULE = Rule(
    name="ternary",
    message="a conditional expression on a tensor can be a select",
    node=ast.IfExp,
    pattern=_tests.tests_a_tensor,
    conditions=_select.conditions(branch_of),
    replacement=replacement,
    plain_conditions=[
        _plain.test_is_plain,
        *_plain.conditions(lambda site: (site.node.body, site.node.orelse)),
    ],
    plain_replacement=plain_replacement,
)
