"""What the rules that only explain a break have in common."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.foreign import C_MODULES, PACKAGES, SCIPY_FUNCTION
from transpile.analysis.python.side_effects import assigned_values
from transpile.rule import Site

LIBRARIES = PACKAGES | C_MODULES
_MESSAGE_TAKERS = {"guard", "holds", "late"}


def is_traced(site: Site[Any]) -> bool:
    """Whether the site is among tensor code, and not merely in a message or an error."""
    for node in (site.node, *site.ancestors()):
        parent = site.at(node).parent
        if isinstance(node, ast.Raise) or (isinstance(parent, ast.Assert) and node is parent.msg):
            return False
        if isinstance(node, ast.Lambda) and site.runtime_function(parent) in _MESSAGE_TAKERS:
            return False
    return site.facts.handles_tensors


def is_scipys(full_name: str) -> bool:
    """Whether it names a function of SciPy that the runtime can call itself."""
    return bool(SCIPY_FUNCTION.fullmatch(full_name))


def values_of(site: Site[Any], names: set[str]) -> list[ast.expr]:
    """All that the function assigns to these variables."""
    return [value for name, value in assigned_values(site.facts.scope.nodes) if name in names]


def calls_c_library(site: Site[Any], call: ast.Call) -> bool:
    """As `library.f(...)` does, after `library = ctypes.CDLL(...)`."""
    owner = call.func.value if isinstance(call.func, ast.Attribute) else None
    return getattr(owner, "id", "") in site.facts.scope.module.imports.c_libraries
