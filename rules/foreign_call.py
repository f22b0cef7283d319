"""Tensors go to a library that Dynamo cannot trace, such as SciPy or OpenCV.

Stays:

    from scipy.optimize import linear_sum_assignment

    y, z = linear_sum_assignment(x.numpy())

NumPy is not among them: Dynamo traces most of it.
"""

from __future__ import annotations

import ast

from transpile.analysis.effects import assigned_values
from transpile.analysis.kinds import Kind
from transpile.analysis.syntax import arguments_of, called_name, names_read, walk
from transpile.rule import Rule, Site

from . import _explain

_FOREIGN = {
    *("PIL", "cupy", "cv2", "faiss", "jax", "librosa", "matplotlib", "pandas", "pycocotools"),
    *("scipy", "skimage", "sklearn", "tensorflow"),
}


def package_of(site: Site[ast.Call]) -> str:
    return site.resolve(site.node.func).partition(".")[0]


def takes_tensor_values(site: Site[ast.Call]) -> bool:
    def is_from_a_tensor(expr: ast.expr) -> bool:
        calls = (node for node in walk(expr) if isinstance(node, ast.Call))
        return any(called_name(call) in {"cpu", "numpy"} for call in calls) or (
            site._facts.kinds.of(expr) >= Kind.LIKELY
        )

    arguments = arguments_of(site.node)
    read = names_read(arguments)
    assigned = (v for name, v in assigned_values(site._facts.scope.nodes) if name in read)
    return any(map(is_from_a_tensor, [*arguments, *assigned]))


def pattern(site: Site[ast.Call]) -> bool:
    return package_of(site) in _FOREIGN and _explain.is_traced(site) and takes_tensor_values(site)


RULE = Rule(
    name="foreign-call",
    message="Dynamo cannot trace this library",
    node=ast.Call,
    pattern=pattern,
    conditions=[lambda site: f"Dynamo cannot trace {package_of(site)}"],
    priority=-100,
    advice="use torch's own function if it has one, or wrap the call in `torch.library.custom_op`",
)
