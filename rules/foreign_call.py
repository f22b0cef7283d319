"""Tensors go to a library that Dynamo cannot trace, such as OpenCV or a C library.

Not repaired:

    import cv2

    y = cv2.medianBlur(x.numpy(), 3)

NumPy is not among them: Dynamo traces most of it. `host-call` repairs most of SciPy.
"""

from __future__ import annotations

import ast

from transpile.rule import Kind, Rule, Site, syntax

from .shared import explanations, never_compiled

_READS = {"cpu", "data_ptr", "item", "numpy", "tolist"}


def library_of(site: Site[ast.Call], call: ast.Call) -> str:
    """Empty unless Dynamo cannot trace it."""
    if explanations.calls_c_library(site, call):
        return "a C library"
    name = site.resolve(call.func)
    package = name.partition(".")[0]
    return package if package in explanations.LIBRARIES and not explanations.is_scipys(name) else ""


def takes_tensor_values(site: Site[ast.Call]) -> bool:
    def is_from_a_tensor(expr: ast.expr) -> bool:
        calls = (node for node in syntax.walk(expr) if isinstance(node, ast.Call))
        is_read = any(syntax.called_name(call) in _READS for call in calls)
        return is_read or site.kind(expr) >= Kind.LIKELY

    arguments = syntax.arguments_of(site.node)
    assigned = explanations.values_of(site, syntax.names_read(arguments))
    return any(map(is_from_a_tensor, [*arguments, *assigned]))


def pattern(site: Site[ast.Call]) -> bool:
    if not (library_of(site, site.node) and explanations.is_traced(site)):
        return False
    # One finding is enough for `library.f(ctypes.c_void_p(x.data_ptr()))`.
    around = (node for node in site.ancestors() if isinstance(node, ast.Call))
    return takes_tensor_values(site) and not any(library_of(site, call) for call in around)


RULE = Rule(
    name="foreign-call",
    message="Dynamo cannot trace this library",
    node=ast.Call,
    calls=[f"{package}.*" for package in explanations.LIBRARIES],
    pattern=pattern,
    conditions=[lambda site: f"Dynamo cannot trace {library_of(site, site.node)}"],
    never_compiled=[never_compiled.in_driver],
    priority=-100,
    advice="use torch's own function if it has one, or register the call as an operator with "
    "`transpile.graph.OperatorModule`",
)
