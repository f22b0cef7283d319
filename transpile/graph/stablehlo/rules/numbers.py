"""Python's arithmetic on numbers that were read from tensors. What Python raises on is checked."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, Obstructed, emits
from transpile.graph.stablehlo.elements import Operand
from transpile.graph.stablehlo.layout import reshape
from transpile.graph.stablehlo.rules import arithmetic, creation, logic

_TOO_LARGE = "an integer does not fit in 64 bits"

emits("not", "number")(logic.not_)
emits("ite", "number")(logic.where)
emits("float pos", "number")(creation.same)


def _unwrapped(call: Call, rule: Callable[..., Value], *operands: Any) -> Value:
    """Python's integers never wrap. One that has is 2**64 or more from the result in floats."""
    result = rule(call, *operands)
    if call.dtype == torch.int64:
        rough = rule(dataclasses.replace(call, types=[(torch.float64, ())], checks=[]), *operands)
        gap = e.apply("abs", e.subtract(rough, e.convert(result, torch.float64)))
        call.check(e.less(gap, 2.0**62), OverflowError, _TOO_LARGE)
    return result


@emits("abs", "number", rule=arithmetic.abs_)
@emits("neg", "number", rule=arithmetic.neg)
def unary(call: Call, x: Operand, rule: Callable[..., Value]) -> Value:
    return _unwrapped(call, rule, x)


@emits("add", "number", rule=arithmetic.add)
@emits("mul", "number", rule=arithmetic.mul)
@emits("sub", "number", rule=arithmetic.sub)
def binary(call: Call, x: Operand, y: Operand, rule: Callable[..., Value]) -> Value:
    return _unwrapped(call, rule, x, y)


@emits("rshift", "number")
def shift_right(call: Call, x: Operand, by: Operand) -> Value:
    call.check(e.at_most(0, call.cast(by)), ValueError, "negative shift count")
    return logic.shift_right(call, x, by)


@emits("lshift", "number")
def shift_left(call: Call, x: Operand, by: Operand) -> Value:
    shifted = logic.binary(call, x, by, "shift_left")
    call.check(e.equal(shift_right(call, shifted, by), call.cast(x)), OverflowError, _TOO_LARGE)
    return shifted


@emits("_local_scalar_dense")
def item(call: Call, x: Value) -> Value:
    return reshape(x, ())


@emits("sum", "number")
def sum_(call: Call, terms: Sequence[Operand]) -> Value:
    return _unwrapped(call, lambda call: functools.reduce(e.add, map(call.cast, terms)))


@emits("max", "number", direction="GT")
@emits("min", "number", direction="LT")
def choice(call: Call, x: Operand, y: Operand, direction: str) -> Value:
    x, y = call.cast(x), call.cast(y)  # Python keeps the first unless the second beats it.
    return e.select(e.compare(direction, y, x), y, x)


@emits("truediv", "number", divide=e.divide)
@emits("floordiv", "number", divide=arithmetic.floor_divide)
@emits("mod", "number", divide=arithmetic.modulo)
def quotient(call: Call, x: Operand, y: Operand, divide: e.Combine) -> Value:
    if isinstance(y, Value) or y == 0:
        call.check(e.not_equal(call.cast(y), 0), ZeroDivisionError, "division by zero")
    if divide is arithmetic.floor_divide and call.dtype == torch.int64:
        wraps = e.both(e.equal(call.cast(x), -(2**63)), e.equal(call.cast(y), -1))
        call.check(e.invert(wraps), OverflowError, _TOO_LARGE)
    return divide(call.cast(x), call.cast(y))


@emits("ceil", "number", operation="ceil")
@emits("floor", "number", operation="floor")
@emits("round", "number", operation="round_nearest_even")
@emits("trunc", "number", operation=None)
def rounded(call: Call, x: Operand, digits: int | None = None, *, operation: str | None) -> Value:
    if digits is not None:
        raise Obstructed("Python rounds to digits in decimal; use torch.round on the tensor")
    if not isinstance(x, Value) or not x.dtype.is_floating_point:
        return call.cast(x)
    call.check(e.equal(x, x), ValueError, "cannot convert float NaN to integer")
    fits = e.less(e.apply("abs", x), 2.0**63)
    call.check(fits, OverflowError, "cannot convert an infinite or huge float to an integer")
    return e.apply(operation, x) if operation else x


@emits("sqrt", "number")
def sqrt(call: Call, x: Operand) -> Value:
    call.check(e.invert(e.less(call.cast(x), 0)), ValueError, "math domain error")
    return e.apply("sqrt", call.cast(x))


@emits("pow", "number")
def pow_(call: Call, x: Operand, exponent: Operand) -> Value:
    base, raised = call.cast(x), call.cast(exponent)
    if not call.dtype.is_floating_point:
        call.check(e.at_most(0, raised), ValueError, "an integer power has a negative exponent")
        return _unwrapped(call, arithmetic.pow_, x, exponent)
    power = arithmetic.pow_(call, x, exponent)
    is_pole = e.both(e.equal(base, 0), e.less(raised, 0))
    call.check(e.invert(is_pole), ZeroDivisionError, "0.0 cannot be raised to a negative power")
    given, got = (e.less(e.apply("abs", v), math.inf) for v in (e.add(base, raised), power))
    call.check(e.either(got, e.invert(given)), ValueError, "a power is complex or out of range")
    return power
