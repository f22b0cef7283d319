"""Tensors go to a library that Dynamo cannot trace, such as SciPy, OpenCV or a C library.

Stays:

    from scipy.optimize import linear_sum_assignment

    y, z = linear_sum_assignment(x.numpy())

NumPy is not among them: Dynamo traces most of it.
"""

from __future__ import annotations

import ast

from transpile.analysis.foreign import C_MODULES, PACKAGES
from transpile.analysis.python.imports import dotted_parts
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.side_effects import assigned_values
from transpile.analysis.python.syntax import arguments_of, called_name, names_read, walk
from transpile.analysis.tensors.inference import Kind
from transpile.rule import Rule, Site

from . import _explain

_C_LOADERS = {"CDLL", "LoadLibrary", "PyDLL", "WinDLL", "dlopen", "load_library"}
_READS = {"cpu", "data_ptr", "item", "numpy", "tolist"}


def library_of(site: Site[ast.Call], call: ast.Call) -> str:
    """Empty unless Dynamo cannot trace it."""
    if package := site.resolve(call.func).partition(".")[0]:
        return package if package in PACKAGES | C_MODULES else ""
    parts, scope = dotted_parts(call.func) or [], site._facts.scope
    if len(parts) != 2 or not (parts[0] in scope.module.globals or scope.once(_loads_c)):
        return ""
    local = [value for name, value in assigned_values(scope.nodes) if name == parts[0]]
    values: list[ast.expr | None] = [*local] or [scope.module.globals.get(parts[0])]
    is_loaded = all(isinstance(v, ast.Call) and called_name(v) in _C_LOADERS for v in values)
    return "a C library" if is_loaded else ""


def _loads_c(scope: Scope) -> bool:
    return any(isinstance(n, ast.Call) and called_name(n) in _C_LOADERS for n in scope.nodes)


def takes_tensor_values(site: Site[ast.Call]) -> bool:
    def is_from_a_tensor(expr: ast.expr) -> bool:
        calls = (node for node in walk(expr) if isinstance(node, ast.Call))
        return any(called_name(call) in _READS for call in calls) or (
            site._facts.kinds.of(expr) >= Kind.LIKELY
        )

    arguments = arguments_of(site.node)
    read = names_read(arguments)
    assigned = (v for name, v in assigned_values(site._facts.scope.nodes) if name in read)
    return any(map(is_from_a_tensor, [*arguments, *assigned]))


def pattern(site: Site[ast.Call]) -> bool:
    if not (library_of(site, site.node) and _explain.is_traced(site)):
        return False
    # One finding is enough for `library.f(ctypes.c_void_p(x.data_ptr()))`.
    around = (node for node in site._facts.scope.ancestors(site.node) if isinstance(node, ast.Call))
    return takes_tensor_values(site) and not any(library_of(site, call) for call in around)


RULE = Rule(
    name="foreign-call",
    message="Dynamo cannot trace this library",
    node=ast.Call,
    pattern=pattern,
    conditions=[lambda site: f"Dynamo cannot trace {library_of(site, site.node)}"],
    priority=-100,
    advice="use torch's own function if it has one, or register the call as an operator with "
    "`transpile.graph.OperatorModule`",
)
