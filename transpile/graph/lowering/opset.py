"""The operations that a consumer of the view can expect, and their stable names."""

from __future__ import annotations

import builtins
import math
import operator
from typing import Any

import torch

from transpile.graph._private.schemas import Overload, higher_order_name

# Outside core ATen, but left whole by the "lowering" preset.
_BEYOND_CORE = """
    _adaptive_avg_pool3d _assert_async _assert_scalar _assert_tensor_metadata _int_mm
    adaptive_max_pool2d adaptive_max_pool3d as_strided_scatter bitwise_and bitwise_left_shift
    bitwise_or bitwise_right_shift bitwise_xor __lshift__ __rshift__ bucketize copysign cumprod
    diagonal_scatter digamma empty_permuted erfc erfinv exp2 fmax fmin hypot lgamma lift_fresh_copy
    max min nextafter remainder repeat_interleave round scatter searchsorted signbit sort
    sym_constrain_range sym_constrain_range_for_size unfold var_mean view
    cummax cummin kthvalue logcumsumexp median _conj _conj_physical _fft_c2c _neg_view angle complex
    histc polar view_as_complex view_as_real
"""
_KNOWN = {f"aten.{name}" for name in _BEYOND_CORE.split()} | {
    "prims.broadcast_in_dim",
    "prims.convert_element_type",
}

_OPERATORS = "abs add and_ eq floordiv ge gt le lshift lt mod mul ne neg not_ or_ pos pow rshift"
_ON_NUMBERS: dict[Any, str] = {
    **{getattr(operator, name): name.rstrip("_") for name in _OPERATORS.split()},
    **{getattr(operator, name): name for name in ("sub", "truediv", "xor")},
    **{getattr(math, name): name for name in ("ceil", "floor", "pow", "sqrt", "trunc")},
    **{getattr(torch, f"sym_{name}"): name for name in ("float", "ite", "max", "min", "not")},
    torch.sym_int: "trunc",
    torch.sym_sqrt: "sqrt",
    torch.sym_sum: "sum",
    builtins.round: "round",
}


def identify(target: Any, gives_number: bool) -> tuple[str, bool]:
    """A node's stable name, and whether it is a known operation."""
    if isinstance(target, Overload):
        return str(target), torch.Tag.core in target.tags or str(target.overloadpacket) in _KNOWN
    if name := higher_order_name(target):
        return name, name in ("cond", "while_loop")
    for function, name in _ON_NUMBERS.items() if gives_number else ():
        if target is function:
            return f"number.{name}", True
    name = getattr(target, "__name__", type(target).__name__)
    return f"{getattr(target, '__module__', None) or 'python'}.{name}", False
