"""Tensors that are made from NumPy's arrays. Dynamo passes those on as if they were tensors."""

from __future__ import annotations

import torch

from transpile.runtime._private import hooks, leaves, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    callee = values.builtin_among(function, (torch.tensor, *leaves.TENSOR_TYPES))
    if not callee or len(args) != 1 or not values.is_array(array := args[0].realize()):
        return None
    if callee is torch.tensor:  # It would warn that it is given a tensor.
        is_plain = kwargs.keys() <= {"device", "dtype"}
        return (
            trace.emit("clone", trace.call(torch.as_tensor, array, **kwargs)) if is_plain else None
        )
    if kwargs or not values.example(array).dim():  # A scalar may be a size.
        return None
    # These convert an array, and raise for a tensor of another dtype.
    dtype = torch.get_default_dtype() if callee is torch.Tensor else callee.dtype
    device = "cuda" if callee is not torch.Tensor and callee.is_cuda else "cpu"
    return trace.emit(torch.as_tensor, array, dtype=dtype, device=device)
