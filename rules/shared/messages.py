"""Prints, log calls and warnings."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.constructs import messages
from transpile.analysis.heuristics.graph_extent import has_no_graph
from transpile.rule import Reason, Site

ADVICE = "put the message under `if not torch.compiler.is_compiling():`"
HAS_SIDE_EFFECTS = Reason(
    "building the message has side effects",
    "assign that argument to a variable first, and pass the variable",
)
CALLS = "print", "warnings.warn", *(f".{method}*" for method in messages.LOGGER_METHODS)
needs_values = messages.needs_values


def writes_message(site: Site[Any], call: ast.Call) -> bool:
    return messages.writes_message(call, site.facts.scope)


def is_in_message(site: Site[Any]) -> bool:
    """Whether it is part of a log line or an exception, which are built outside the graph."""
    return messages.is_in_message(site.node, site.facts.scope, site.facts.def_use)


def would_split_graph(site: Site[Any]) -> bool:
    """Whether a message here has tensor work around it."""
    return not site.facts.whole.scope.evidence.guess(has_no_graph, site.facts)


def is_compiled_message(site: Site[Any], call: ast.Call) -> bool:
    return writes_message(site, call) and site.facts.may_be_compiled and would_split_graph(site)


def is_in_guard(site: Site[Any]) -> bool:
    """Whether the function is one that builds the exception of a guard."""
    outer, name = site.facts.scope.outer, site.function.name
    return outer is not None and any(
        isinstance(node, ast.Name)
        and node.id == name
        and outer.runtime_function(outer.parents[node]) == "guard"
        for node in outer.nodes
    )
