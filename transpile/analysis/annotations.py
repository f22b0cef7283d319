"""The kinds of value that the rules tell apart, and which one an annotation declares."""

from __future__ import annotations

import ast
import enum
import re

from transpile.analysis.python.syntax import path_of

_TENSOR = re.compile(r"Tensor\b")
_CONTAINER = re.compile(r"(list|tuple|dict|set|sequence|mapping|iterable|callable)\[", re.I)
_NOT_TENSOR = re.compile(r"\b(bool|int|float|str|bytes|ndarray|NDArray|dtype|device|Size)\b")


class Kind(enum.IntEnum):
    """Ordered so that combining two values gives the greater kind."""

    STATIC = enum.auto()
    """No tensor: a flag, a size, a NumPy array."""
    UNKNOWN = enum.auto()
    LIKELY = enum.auto()
    """Came from tensors through code that is out of sight, or is a container of them."""
    SCALAR = enum.auto()
    """A Python value that was read from a tensor."""
    TENSOR = enum.auto()


def annotated(annotation: ast.expr) -> Kind:
    text = path_of(annotation) or ast.unparse(annotation)
    if _TENSOR.search(text):
        return Kind.LIKELY if _CONTAINER.search(text) else Kind.TENSOR
    return Kind.STATIC if _NOT_TENSOR.search(text) else Kind.UNKNOWN
