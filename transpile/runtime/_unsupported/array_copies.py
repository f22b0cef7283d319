"""Conversions to and from NumPy's arrays, which Dynamo passes on as if they were tensors."""

from __future__ import annotations

import torch

from transpile.runtime._private import hooks, host_variables, leaves, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._stand_ins import Number, carried_in


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    if host_variables.is_numpys(function):
        return _on_numbers(trace, function, args, kwargs)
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


def _on_numbers(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    """Among Python's numbers alone, NumPy promotes a float as it does a 0-d array of float64."""
    numbers = [carried_in(one) if values.is_made_symbol(one) else None for one in args]
    floats = [one for one in numbers if isinstance(one, Number) and one.kind is float]
    if (
        kwargs
        or not floats
        or any(values.type_of(one.realize()) not in (float, int) for one in args)
    ):
        return None
    if not all(n.has_one_type and not n.is_narrow and n.carrier.example.is_cpu for n in floats):
        return None
    arrays = (
        host_variables.array_of(trace, trace.value(number.carrier)) if number in floats else one
        for number, one in zip(numbers, args, strict=True)
    )
    return trace.call(function, *arrays)
