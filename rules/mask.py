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

from transpile.analysis.constructs import rows
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.lift_calls import callee_of
from transpile.analysis.python.syntax import indices_of, same_code, walk
from transpile.analysis.tensors.inference import Kind
from transpile.rule import Rule, Site

from . import _lift, _rows


def is_break(facts: FunctionFacts, node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        callee = callee_of(facts.scope, node)
        return callee.name == "masked_select" and facts.forms.selects_rows(node)
    if not isinstance(node, ast.Subscript):
        return False
    if not isinstance(node.ctx, ast.Load) and not is_updated(facts, node):
        # A plain store is no break, unless the mask has no dimensions.
        is_store = isinstance(node.ctx, ast.Store) and facts.forms.selects_rows(node)
        return is_store and facts.ranks.has_no_dimensions(node.slice)
    return facts.forms.selects_rows(node) or is_used_as_masked(facts, node)


def is_updated(facts: FunctionFacts, node: ast.expr) -> bool:
    parent = facts.scope.parents[node]
    return isinstance(parent, ast.AugAssign) and parent.target is node


def is_used_as_masked(facts: FunctionFacts, lookup: ast.Subscript) -> bool:
    """For an index of unknown dtype, the evidence is a write back through it or a reduction."""
    index = indices_of(lookup)[0]
    if facts.kinds.of(lookup.value) is Kind.STATIC or not facts.forms.may_be_mask(index):
        return False
    is_tensor = max(map(facts.kinds.of, (lookup.value, index))) >= Kind.LIKELY
    if is_updated(facts, lookup):
        return is_tensor
    for end in rows.reductions_and_writes(facts, lookup):
        if isinstance(end, ast.Subscript) and isinstance(end.ctx, ast.Store):
            is_same_index = same_code(indices_of(end)[0], index)
            if is_same_index and facts.kinds.of(end.value) is not Kind.STATIC:
                return True
        elif end is lookup or (is_tensor and lookup in walk(end)):
            return True
    return False


def rows_end_well(site: Site[Any]) -> str | None:
    return _rows.rows_end_well(site) if _lift.operation_of(site) is site.node else None


RULE = Rule(
    name="mask",
    message="rows picked by a mask can stay in the graph",
    node=(ast.Subscript, ast.Call, ast.Name, ast.Attribute),
    pattern=_lift.pattern(is_break),
    conditions=[rows_end_well],
    replacement=_lift.replacement,
    advice=_rows.KEEP_ALL,
)
