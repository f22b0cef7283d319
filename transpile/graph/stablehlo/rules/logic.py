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

COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")


def _enter_comparison(name: str) -> None:
    @emits(f"{name}.Tensor {name}.Scalar")
    def rule(call: Call, x: Operand, y: Operand) -> Value:
        dtype = e.promoted(x, y)
        return e.compare(name.upper(), call.cast(x, dtype), call.cast(y, dtype))


def _enter_connective(name: str) -> None:
    @emits(name, "number")
    @emits(f"logical_{name} bitwise_{name}.Tensor bitwise_{name}.Scalar")
    @emits(f"bitwise_{name}.Scalar_Tensor")
    def rule(call: Call, x: Operand, y: Operand) -> Value:
        return e.apply(name, call.cast(x), call.cast(y))


for _name in COMPARISONS:
    _enter_comparison(_name)
for _name in ("and", "or", "xor"):
    _enter_connective(_name)


@emits("logical_not bitwise_not")
def not_(call: Call, x: Operand) -> Value:
    return e.invert(call.cast(x))


@emits("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar")
@emits("bitwise_left_shift.Scalar_Tensor __lshift__.Tensor __lshift__.Scalar")
def shift_left(call: Call, x: Operand, by: Operand) -> Value:
    return e.apply("shift_left", call.cast(x), call.cast(by))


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


@emits("maximum")
def maximum(call: Call, x: Operand, y: Operand) -> Value:
    return e.maximum(call.cast(x), call.cast(y))


@emits("minimum")
def minimum(call: Call, x: Operand, y: Operand) -> Value:
    return e.minimum(call.cast(x), call.cast(y))


@emits("fmax")
def fmax(call: Call, x: Value, y: Value) -> Value:
    x, y = call.cast(x), call.cast(y)
    return e.select(e.either(e.less(y, x), e.is_nan(y)), x, y)


@emits("fmin")
def fmin(call: Call, x: Value, y: Value) -> Value:
    x, y = call.cast(x), call.cast(y)
    return e.select(e.either(e.less(x, y), e.is_nan(y)), x, y)


@emits("relu")
def relu(call: Call, x: Value) -> Value:
    return e.maximum(x, 0)


@emits("clamp clamp.Tensor hardtanh")
def clamp(call: Call, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = call.cast(x) if low is None else maximum(call, x, _bound(call, low, is_upper=False))
    return x if high is None else minimum(call, x, _bound(call, high, is_upper=True))


def _bound(call: Call, bound: Operand, is_upper: bool) -> Value:
    is_integer = e.is_whole(call.dtype) and call.dtype != torch.bool
    if is_integer and torch_releases.skips_bounds_beyond_dtype():
        limit = e.extreme(call.dtype, largest=is_upper)
        if not isinstance(bound, Value):
            bound = (min if is_upper else max)(bound, limit)
        elif bound.is_number and bound.dtype != torch.bool:
            bound = replace((e.minimum if is_upper else e.maximum)(bound, limit), is_number=True)
    return call.stored(bound)
