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

from transpile.rule import BreakKind, Pattern, Reason, Rule, Site, Template

from .shared import lift, never_compiled, rows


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
    breaks=BreakKind.SIZE,
    always_breaks=True,
    pattern=Pattern(
        "{tensor}.{method}({*args})",
        "{function}({*args})",
        method=["unique", "unique_consecutive"],
        function=["torch.*unique", "torch.*unique_consecutive"],
        when=[lambda site: site.selects_rows(site.node), lift.is_pending],
    ),
    conditions=[gives_values_only],
    heuristics=[rows.rows_end_well],
    never_compiled=[never_compiled.in_setup_code],
    replacement=Template("{rt}.lift({tensor}).{method}({*args})", "{rt}.lift({function})({*args})"),
    advice="sort the values, and mark where each run starts with `x[1:] != x[:-1]`",
)
