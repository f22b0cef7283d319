"""Where a break is worth explaining."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.heuristics.never_compiled import is_disabled
from transpile.rule import Site

_MESSAGE_TAKERS = {"guard", "holds", "late"}


def is_traced(site: Site[Any]) -> bool:
    """Whether the site is in model code, and not merely in the text of a message or an error."""
    scope = site._facts.scope
    if site._facts.is_plainly_for_host or not site._facts.is_model_code or is_disabled(scope):
        return False
    for node in (site.node, *scope.ancestors(site.node)):
        parent = scope.parents[node]
        if isinstance(node, ast.Raise) or (isinstance(parent, ast.Assert) and node is parent.msg):
            return False
        if isinstance(node, ast.Lambda) and scope.runtime_function(parent) in _MESSAGE_TAKERS:
            return False
    return True
