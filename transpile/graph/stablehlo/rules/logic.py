"""Comparisons, choices and bits."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo import torch_releases
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, emits
from transpile.graph.stablehlo.elements import Operand


def compare(call: Call, x: Operand, y: Operand, direction: str) -> Value:
    dtype = e.promoted(x, y)
    return e.compare(direction, call.cast(x, dtype), call.cast(y, dtype))


def compare_numbers(call: Call, x: Operand, y: Operand, direction: str) -> Value:
    dtype = torch.float64 if e.promoted(x, y).is_floating_point else torch.int64
    return e.compare(direction, call.cast(x, dtype), call.cast(y, dtype))


@emits("maximum", operation="maximum")
@emits("minimum", operation="minimum")
@emits("nextafter", operation="chlo.next_after")
@emits("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar", operation="shift_left")
@emits("bitwise_left_shift.Scalar_Tensor", operation="shift_left")
@emits("__lshift__.Tensor __lshift__.Scalar", operation="shift_left")
def binary(call: Call, x: Operand, y: Operand, operation: str) -> Value:
    """In the result's own dtype, with no widening."""
    return e.apply(operation, call.cast(x), call.cast(y))


for _name in ("eq", "ge", "gt", "le", "lt", "ne"):
    emits(f"{_name}.Tensor {_name}.Scalar", direction=_name.upper())(compare)
    emits(_name, "number", direction=_name.upper())(compare_numbers)
for _name in ("and", "or", "xor"):
    emits(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar", operation=_name)(binary)
    emits(f"bitwise_{_name}.Scalar_Tensor logical_{_name}", operation=_name)(binary)
    emits(_name, "number", operation=_name)(binary)


@emits("logical_not bitwise_not")
def not_(call: Call, x: Operand) -> Value:
    return e.invert(call.cast(x))


@emits("bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar")
@emits("bitwise_right_shift.Scalar_Tensor __rshift__.Tensor __rshift__.Scalar")
def shift_right(call: Call, x: Operand, by: Operand) -> Value:
    kind = "arithmetic" if call.dtype.is_signed else "logical"
    return e.apply(f"shift_right_{kind}", call.cast(x), call.cast(by))


@emits("isnan")
def isnan(call: Call, x: Value) -> Value:
    return e.is_nan(x)


@emits("isinf")
def isinf(call: Call, x: Value) -> Value:
    return e.equal(e.apply("abs", x), math.inf) if x.dtype.is_floating_point else e.is_nan(x)


@emits("signbit")
def signbit(call: Call, x: Value) -> Value:
    return e.has_sign(x)


@emits("where.self")
def where(call: Call, when: Operand, x: Operand, y: Operand) -> Value:
    return e.select(call.cast(when, torch.bool), call.cast(x), call.cast(y))


@emits("fmax", direction="GT")
@emits("fmin", direction="LT")
def ignoring_nan(call: Call, x: Value, y: Value, direction: str) -> Value:
    x, y = call.cast(x), call.cast(y)
    return e.select(e.either(e.compare(direction, x, y), e.is_nan(y)), x, y)


@emits("relu")
def relu(call: Call, x: Value) -> Value:
    return e.maximum(x, 0)


@emits("clamp clamp.Tensor hardtanh")
def clamp(call: Call, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = call.cast(x)
    x = x if low is None else e.maximum(x, _bound(call, low, is_upper=False))
    return x if high is None else e.minimum(x, _bound(call, high, is_upper=True))


def _bound(call: Call, bound: Operand, is_upper: bool) -> Value:
    is_integer = e.is_whole(call.dtype) and call.dtype != torch.bool
    if is_integer and torch_releases.skips_bounds_beyond_dtype():
        limit = e.extreme(call.dtype, largest=is_upper)
        if not isinstance(bound, Value):
            bound = (min if is_upper else max)(bound, limit)
        elif bound.is_number and bound.dtype != torch.bool:
            bound = replace((e.minimum if is_upper else e.maximum)(bound, limit), is_number=True)
    return call.stored(bound)
