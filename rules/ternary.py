"""A conditional expression on a tensor becomes one `where`.

Before:

    y = x / 2 if x.norm() > 1 else x

After:

    y = _rt.where(x.norm() > 1, lambda: x / 2, lambda: x)
"""

from __future__ import annotations

import ast

from transpile.rule import (
    Arm,
    Branch,
    BreakKind,
    Code,
    Desugaring,
    Pattern,
    Rule,
    Site,
    Template,
    conditional,
    in_place_of,
    syntax,
)

from .shared import branches, plain


def as_statement(site: Site[ast.IfExp]) -> Desugaring | None:
    """A `:=` in an arm needs a `def`, so the expression first becomes an `if` statement."""
    node = site.node
    if not syntax.names_bound([node.body, node.orelse]):
        return None
    match statement := site.parent:
        case ast.Assign([ast.Name(name)]):
            head = f"{name} = "
        case ast.Return():
            head = "return "
        case _:
            return None
    then, otherwise = (Code.join("", [head, arm]) for arm in (node.body, node.orelse))
    change = in_place_of([statement], conditional(node.test, [then], [otherwise]))
    return Desugaring(changes=[change], tests=[node.test])


def branch_of(site: Site[ast.IfExp]) -> Branch | None:
    arms = Arm(value=site.node.body), Arm(value=site.node.orelse)
    return None if as_statement(site) else site.branch(site.node.test, *arms)


RULE = Rule(
    name="ternary",
    message="this conditional expression on a tensor can become `torch.where`",
    breaks=BreakKind.BRANCH,
    always_breaks=True,
    pattern=Pattern(
        "{otherwise} if not {test} else {then}",
        "{then} if {test} else {otherwise}",
        tensor="test",
    ),
    conditions=branches.can_be_selected(branch_of),
    heuristics=[branches.is_worth_selecting(branch_of)],
    desugaring=as_statement,
    replacement=Template("{rt}.where({test:truth}, lambda: {then}, lambda: {otherwise})"),
    plain_conditions=[
        plain.test_is_plain,
        plain.arms_are_plain(lambda site: (site.node.body, site.node.orelse)),
    ],
    plain_replacement=Template(
        "{torch}.where({test:mask}, {then}, {otherwise})",
        mask=plain.mask,
        caveats=plain.SELECT_CAVEATS,
    ),
    advice=branches.ADVICE,
)
