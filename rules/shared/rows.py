"""What `x[mask]` and `unique` have in common: the graph can only mark their rows, not drop any."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.constructs import rows
from transpile.analysis.constructs.uses import End
from transpile.analysis.python.syntax import indices_of
from transpile.analysis.tensors import ranks
from transpile.rule import MayBeTensor, Reason, Site

from . import lift

KEEP_ALL = "keep every row, and apply the mask with `torch.where` or `masked_fill`"
_WITH_MASK = "hand on the whole tensor with its mask, and select outside the compiled code"
_ADVICE = {
    **dict.fromkeys([End.REARRANGED, End.MULTIPLIED, End.LOOP], KEEP_ALL),
    **dict.fromkeys([End.RETURNED, End.STORED, End.FOREIGN, End.TEXT], _WITH_MASK),
}
_COUNT_ADVICE = dict.fromkeys([End.SIZE, End.SLICE, End.LIST_INDEX], "pad to a fixed size")


def may_index_by_tensor(lookup: ast.Subscript, may_be_tensor: MayBeTensor) -> bool:
    """For the screen."""
    return any(map(may_be_tensor, indices_of(lookup))) and may_be_tensor(lookup.value)


def may_be_mask(site: Site[Any], index: ast.expr) -> bool:
    """Whether `index` is an argument of which nothing shows that it holds positions."""
    return site.facts.provenance.may_be_mask(index)


def may_be_one_position(site: Site[Any], index: ast.expr) -> bool:
    """`t`, `k - 1` or `lengths[i] - 1`, where the source does not show the rank."""
    return ranks.may_be_one_position(site.facts, index)


def has_varying_length(site: Site[Any], expr: ast.expr) -> bool:
    return site.facts.provenance.has_varying_length(expr)


def reductions_and_writes(site: Site[Any]) -> list[ast.AST]:
    """What is reduced of the selection, and the targets that it is written to."""
    return rows.reductions_and_writes(site.facts, site.node)


def rows_end_well(site: Site[Any]) -> str | None:
    uses = rows.uses_of(site.facts, site.node)
    reason = lift.first_bad_use("the selection", uses, _ADVICE)
    reason = reason or lift.first_bad_use("the length of the selection", uses, _COUNT_ADVICE)
    if not reason and {use.end for use in uses}.isdisjoint({End.COMPUTED, End.TESTED, End.MESSAGE}):
        return Reason("the selection is neither reduced nor written back", KEEP_ALL)
    return reason or lift.tests_can_be_repaired(site, "the length of the selection", uses)
