"""Python numbers and truth values that are read out of tensors, and where they end up."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis import vocabulary as known
from transpile.analysis.constructs import scalar_reads
from transpile.analysis.constructs.uses import End, Use
from transpile.analysis.heuristics.graph_extent import splits_work
from transpile.analysis.python.syntax import called_name, path_of, walk
from transpile.analysis.tensors.calls import ASKS_ABOUT_VALUES
from transpile.rule import Reason, Site

from . import lift

METHODS = known.SCALAR_READS - {"numpy"}
FUNCTIONS = {*scalar_reads.READING_BUILTINS, "math.*", *(f"torch.*{name}" for name in METHODS)}
_BY_TRUTH = {End.IDENTIFIED: "test its truth, as in `if flag:` or `if not flag:`"}
_AS_A_NUMBER = "pass it in as a Python number, or work it out from shapes"
_ADVICE = {
    End.SIZE: f"{_AS_A_NUMBER}, or pad to a fixed size",
    End.LOOP: f"{_AS_A_NUMBER}, or loop up to a fixed bound and mask",
    End.SLICE: f"{_AS_A_NUMBER}, or mask with `torch.arange(n) < bound`",
    End.LIST_INDEX: "stack the items into a tensor, and index that",
    End.FOREIGN: "use torch's own function, on the tensor",
    End.TEXT: "build the text outside the compiled code",
}


def reads_tensor(site: Site[Any]) -> bool:
    return scalar_reads.reads_tensor(site.facts, site.node)


def converts_traced_number(site: Site[Any]) -> bool:
    """As `int(n)` and `math.sqrt(n)` do, where `n` was read from a tensor and lifted."""
    facts, node = site.facts, site.node
    return scalar_reads.converts_number(facts, node) and scalar_reads.is_traced(facts, node)


def is_not_compared_with_is(site: Site[Any], what: str = "the number") -> str | None:
    """The runtime cannot see an `is`, and a traced bool is not Python's `True`."""
    uses, in_callers = _uses(site)
    reason = lift.first_bad_use(what, uses, _BY_TRUTH)
    return reason or lift.first_bad_use(f"in a caller, {what}", in_callers, _BY_TRUTH)


def can_stay_in_graph(site: Site[Any]) -> str | None:
    uses, in_callers = _uses(site)
    reason = lift.first_bad_use("the number", uses, _ADVICE)
    return reason or lift.first_bad_use("in a caller, the number", in_callers, _ADVICE)


def is_needed_in_graph(site: Site[Any]) -> str | None:
    uses, in_callers = _uses(site)
    ends, name = {use.end for use in uses + in_callers}, site.function.name
    if End.TESTED in ends or (End.RETURNED in ends and _is_tested_out_of_sight(site, name)):
        return None
    # A constructor is worth an edit for its checks alone.
    if name != "__init__":
        is_list = isinstance(site.node, ast.Call) and called_name(site.node) == "tolist"
        is_kept = not is_list and any(use.end in (End.RETURNED, End.STORED) for use in uses)
        if End.COMPUTED in ends or (is_kept and splits_work(site.facts, site.node)):
            return None
    return Reason(
        "the number does not come back to tensor arithmetic or a test",
        "hand on the tensor, and read it outside the compiled code",
    )


def tests_can_be_repaired(site: Site[Any], what: str = "the number") -> str | None:
    return lift.tests_can_be_repaired(site, what, scalar_reads.uses_of(site.facts, site.node))


def _uses(site: Site[Any]) -> tuple[list[Use], list[Use]]:
    """Those in the function and, if it returns the value, those in its callers."""
    uses = scalar_reads.uses_of(site.facts, site.node)
    is_returned = any(use.end is End.RETURNED for use in uses)
    return uses, scalar_reads.uses_in_callers(site.facts) if is_returned else []


def _is_tested_out_of_sight(site: Site[Any], name: str) -> bool:
    """As the result of `has_nans`, or of a property that its class reads, may well be."""
    members = site.facts.scope.class_facts
    reads = (node for node in walk(members.nodes) if isinstance(node, ast.Attribute))
    is_property = name in members.properties and f"self.{name}" in map(path_of, reads)
    return is_property or bool(ASKS_ABOUT_VALUES.fullmatch(name))
