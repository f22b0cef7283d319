"""Reads that the runtime may answer ahead of the graph, and the signs that it cannot."""

from __future__ import annotations

import ast
from itertools import chain
from typing import Any

from transpile.analysis import vocabulary as known
from transpile.analysis.constructs import reads, scalar_reads
from transpile.analysis.constructs.uses import End
from transpile.analysis.heuristics import activations, graph_extent, never_compiled
from transpile.analysis.heuristics.naming import SIZE_NAME
from transpile.analysis.python.local_calls import callers_of
from transpile.analysis.python.syntax import walk
from transpile.rule import Kind, Site

SIZE_KEYWORDS = reads.SIZE_KEYWORDS
SIZED_BY_DATA = known.SIZED_BY_DATA | {"tensor_split", "where"}
TAKE_SIZES = {*known.TAKE_SIZES, *known.SIZE_POSITIONS}
SIZE_POSITIONS = known.SIZE_POSITIONS
TAKE_NO_TENSOR_FIRST = known.TAKE_NO_TENSOR_FIRST
_DECIDES = {End.IDENTIFIED, End.LIST_INDEX, End.LOOP, End.SIZE, End.SLICE, End.TESTED}
_HANDED_ON = {End.COMPUTED, End.PASSED_ON, End.RETURNED, End.STORED}


def operands(site: Site[Any]) -> list[ast.expr]:
    """What the node needs the values of."""
    return reads.operands(site.facts, site.node)


def is_marked(site: Site[Any]) -> bool:
    return reads.is_marked(site.facts, site.node)


def comes_from_inputs(site: Site[Any]) -> str | None:
    sources = (activations.source_of(site.facts, part) for part in operands(site))
    return next((f"the value depends on {source}" for source in sources if source), None)


def is_no_float(site: Site[Any]) -> str | None:
    """A float has too many values for a guard, and is no size."""
    numbers = [part for part in operands(site) if site.kind(part) is Kind.SCALAR]
    origins = [read for part in numbers for read in scalar_reads.sources_of(site.facts, part)]
    is_float = any(_gives_float(site, read) for read in (site.node, *origins))
    return "the number is a float" if is_float else None


def _gives_float(site: Site[Any], read: ast.AST) -> bool:
    if not (isinstance(read, ast.Call) and scalar_reads.reads_tensor(site.facts, read)):
        return False
    callee = site.callee(read)
    if callee.name not in ("item", "tolist"):
        return callee.full_name == "float" or callee.full_name.startswith("math.")
    return reads.is_float(site.facts, callee.inputs[0])


def has_graph_around(site: Site[Any]) -> str | None:
    """A read at the end of a metric, or in code without tensor work, cuts no graph short."""
    facts = site.facts
    if graph_extent.has_no_graph(facts) and not _serves_forward(site):
        return "the function computes nothing with tensors"
    if not (isinstance(site.node, ast.expr) and scalar_reads.reads_tensor(facts, site.node)):
        return None
    ends = {use.end for use in scalar_reads.uses_of(facts, site.node)}
    if End.RETURNED in ends:
        ends.update(use.end for use in scalar_reads.uses_in_callers(facts))
    if not ends.isdisjoint({End.FOREIGN, End.TEXT}):
        return "the number leaves torch"
    names = (node.id for node in walk(site.node) if isinstance(node, ast.Name))
    is_used = ends & _HANDED_ON and (any(map(SIZE_NAME.search, names)) or _serves_forward(site))
    return None if is_used or ends & _DECIDES else "the number decides nothing"


def _serves_forward(site: Site[Any]) -> bool:
    scope = site.facts.whole.scope
    callers = (caller for caller, _ in callers_of(scope) if caller)
    return any(map(never_compiled.runs_in_forward, chain([scope], callers)))
