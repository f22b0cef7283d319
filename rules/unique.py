"""`unique` stays in the graph, if its values are only counted, reduced or shown in a message.

It covers `unique_consecutive` too.

Before:

    seen = x.unique()
    y = (seen > 1).any()

After:

    seen = _rt.lift(x).unique()
    y = (seen > 1).any()
"""

from __future__ import annotations

import ast

from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.lift_calls import callee_of
from transpile.rule import Reason, Rule, Site

from . import _lift, _rows


def is_break(facts: FunctionFacts, node: ast.Call) -> bool:
    is_call = isinstance(node, ast.Call) and facts.forms.selects_rows(node)
    return is_call and callee_of(facts.scope, node).name.startswith("unique")


def gives_values_only(site: Site[ast.Call]) -> str | None:
    options = (keyword for keyword in site.node.keywords if keyword.arg != "sorted")
    if all(ast.unparse(keyword.value) in ("None", "False") for keyword in options):
        return None
    return Reason(
        "`unique` is asked for rows, counts or an inverse",
        "count with `scatter_add` into a tensor of fixed size",
    )


RULE = Rule(
    name="unique",
    message="`unique` that is only counted or reduced can stay in the graph",
    node=ast.Call,
    pattern=_lift.pattern(is_break),
    conditions=[gives_values_only, _rows.rows_end_well],
    replacement=_lift.replacement,
    advice="sort the values, and mark where each run starts with `x[1:] != x[:-1]`",
)
