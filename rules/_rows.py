"""What `x[mask]` and `unique` have in common: the graph can only mark their rows, not drop any."""

from __future__ import annotations

from typing import Any

from transpile.analysis.constructs import rows
from transpile.analysis.constructs.uses import End, Use
from transpile.rule import Reason, Site

from . import _lift

KEEP_ALL = "keep every row, and apply the mask with `torch.where` or `masked_fill`"
_WITH_MASK = "hand on the whole tensor with its mask, and select outside the compiled code"
ADVICE = {
    **dict.fromkeys([End.REARRANGED, End.MULTIPLIED, End.LOOP], KEEP_ALL),
    **dict.fromkeys([End.RETURNED, End.STORED, End.FOREIGN, End.TEXT], _WITH_MASK),
}
COUNT_ADVICE = dict.fromkeys([End.SIZE, End.SLICE, End.LIST_INDEX], "pad to a fixed size")


def uses_of(site: Site[Any]) -> list[Use]:
    """Where a run broke the graph in a helper, its rows are followed into the module's callers."""
    facts = site._facts
    uses = rows.uses_of(facts, site.node)
    inside = [use for use in uses if use.end is not End.RETURNED]
    callers = list(facts.callers()) if facts.scope.was_traced and inside != uses else []
    later = [use for caller, call in callers for use in rows.uses_of(caller, call)]
    return inside + later if callers else uses


def rows_end_well(site: Site[Any]) -> str | None:
    uses = uses_of(site)
    reason = _lift.first_bad_use("the selection", uses, ADVICE)
    reason = reason or _lift.first_bad_use("the length of the selection", uses, COUNT_ADVICE)
    if not reason and {use.end for use in uses}.isdisjoint({End.COMPUTED, End.TESTED, End.MESSAGE}):
        return Reason("the selection is neither reduced nor written back", KEEP_ALL)
    return reason or _lift.tests_can_be_repaired(site, "the length of the selection", uses)
