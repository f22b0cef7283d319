"""Rows picked by a boolean mask stay in the graph, if they are only reduced or written back.

The graph computes on every row and masks the result. What the other rows hold, even NaN or
infinity, reaches neither values nor gradients.

Before:

    keep = x > 0
    y = x[keep].log().mean()
    z[keep] = x[keep].sqrt()

After:

    keep = x > 0
    y = _rt.lift(x)[keep].log().mean()
    z[keep] = _rt.lift(x)[keep].sqrt()
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import BreakKind, Kind, Pattern, Rule, Site, Template, syntax

from .shared import lift, never_compiled, rows


def is_break(site: Site[Any]) -> bool:
    node = site.node
    if isinstance(node, ast.Call):
        return site.selects_rows(node)
    if isinstance(node.ctx, ast.Load) or is_updated(site):
        return site.selects_rows(node) or is_used_as_masked(site)
    # A plain store is no break, unless the mask has no dimensions.
    is_store = isinstance(node.ctx, ast.Store) and site.selects_rows(node)
    return is_store and site.has_no_dimensions(node.slice)


def is_updated(site: Site[ast.Subscript]) -> bool:
    return isinstance(site.parent, ast.AugAssign) and site.parent.target is site.node


def is_used_as_masked(site: Site[ast.Subscript]) -> bool:
    """For an index of unknown dtype, the sign is a write back through it or a reduction."""
    lookup, index = site.node, syntax.indices_of(site.node)[0]
    if site.kind(lookup.value) is Kind.STATIC or not rows.may_be_mask(site, index):
        return False
    is_tensor = max(map(site.kind, (lookup.value, index))) >= Kind.LIKELY
    if is_updated(site):
        return is_tensor
    for end in rows.reductions_and_writes(site):
        if isinstance(end, ast.Subscript) and isinstance(end.ctx, ast.Store):
            is_same_index = syntax.same_code(syntax.indices_of(end)[0], index)
            if is_same_index and site.kind(end.value) is not Kind.STATIC:
                return True
        elif end is lookup or (is_tensor and lookup in syntax.walk(end)):
            return True
    return False


def rows_end_well(site: Site[Any]) -> str | None:
    is_target = isinstance(getattr(site.node, "ctx", None), ast.Store)
    return None if is_target else rows.rows_end_well(site)


RULE = Rule(
    name="mask",
    message="rows picked by a mask can stay in the graph",
    breaks=BreakKind.SIZE,
    always_breaks=True,
    pattern=Pattern(
        "{tensor}[{index}]",
        "{tensor}.masked_select({*args})",
        "{function}({*args})",
        function=["torch.*masked_select"],
        when=[is_break, lift.is_pending],
    ),
    screen=lambda node, test: isinstance(node, ast.Call) or rows.may_index_by_tensor(node, test),
    heuristics=[rows_end_well],
    never_compiled=[never_compiled.in_setup_code],
    replacement=Template(
        "{rt}.lift({tensor})[{index}]",
        "{rt}.lift({tensor}).masked_select({*args})",
        "{rt}.lift({function})({*args})",
    ),
    advice=rows.KEEP_ALL,
)
