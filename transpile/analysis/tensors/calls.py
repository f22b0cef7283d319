"""The kind of a call's result, where the name of the callee tells."""

from __future__ import annotations

import re

from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind
from transpile.analysis.heuristics.naming import MODEL_NAME, SIZE_NAME
from transpile.analysis.python.lift_calls import Callee
from transpile.analysis.python.syntax import path_of
from transpile.analysis.tensors import usage

CONVERTERS = {"all", "any", "bool", "complex", "float", "format", "int", "repr", "str"}
PASS_THROUGH = {"abs", "enumerate", "max", "min", "pow", "reversed", "round", "sum", "zip"}
_STATIC_BUILTINS = {"callable", "hasattr", "id", "isinstance", "issubclass", "len", "range", "type"}
ASKS_ABOUT_VALUES = re.compile(
    r"_?(is|has|any|all|contains)_(\w+_)?(nans?|infs?|(non_?)?finite|converged|overflow(ed)?"
    r"|zeros?|close|positive|negative)(_or_\w+)?"
)


def known_result(callee: Callee, receiver: Kind, arguments: Kind) -> Kind | None:
    """For torch, the builtins and tensor methods. `arguments` is the greatest of their kinds."""
    full_name, name = callee.full_name, callee.name
    if known.is_tensor_function(full_name):
        return Kind.TENSOR
    if full_name.startswith("torch."):
        return Kind.SCALAR if name in known.SCALAR_READS else Kind.STATIC
    if full_name in _STATIC_BUILTINS or full_name.startswith(usage.ARRAY_PACKAGES):
        return Kind.STATIC
    if full_name in CONVERTERS or full_name.startswith("math."):
        return Kind.SCALAR if arguments >= Kind.SCALAR else Kind.STATIC
    if full_name in PASS_THROUGH:
        return arguments
    if callee.receiver is None:
        return None
    if name in known.METADATA_METHODS or name == "numpy" or receiver is Kind.STATIC:
        return Kind.STATIC
    if receiver is not Kind.TENSOR and MODEL_NAME.search(path_of(callee.receiver) or ""):
        return None
    if name in known.SCALAR_READS:
        return Kind.SCALAR
    if name in known.TENSOR_METHODS:
        return Kind.TENSOR
    if receiver is Kind.TENSOR:
        is_metadata = name.startswith(("is_", "has_")) or name.endswith(("_shape", "_size"))
        return Kind.STATIC if is_metadata and "_to_" not in name else Kind.TENSOR
    return Kind.SCALAR if receiver is Kind.SCALAR else None


def guessed_result(callee: Callee, arguments: Kind) -> Kind:
    """For code that is out of sight."""
    if arguments not in (Kind.LIKELY, Kind.TENSOR) or SIZE_NAME.search(callee.name):
        return Kind.UNKNOWN
    return Kind.SCALAR if ASKS_ABOUT_VALUES.fullmatch(callee.name) else Kind.LIKELY
