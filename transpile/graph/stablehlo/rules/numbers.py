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


def _enter_unary(name: str, rule: Callable[..., Value]) -> None:
    @emits(name, "number")
    def checked(call: Call, x: Operand) -> Value:
        return _unwrapped(call, rule, x)


def _enter_binary(name: str, rule: Callable[..., Value]) -> None:
    @emits(name, "number")
    def checked(call: Call, x: Operand, y: Operand) -> Value:
        return _unwrapped(call, rule, x, y)


@emits("rshift", "number")
def shift_right(call: Call, x: Operand, by: Operand) -> Value:
    call.check(e.at_most(0, call.cast(by)), ValueError, "negative shift count")
    return logic.shift_right(call, x, by)


@emits("lshift", "number")
def shift_left(call: Call, x: Operand, by: Operand) -> Value:
    shifted = logic.shift_left(call, x, by)
    call.check(e.equal(shift_right(call, shifted, by), call.cast(x)), OverflowError, _TOO_LARGE)
    return shifted


@emits("_local_scalar_dense")
def item(call: Call, x: Value) -> Value:
    return reshape(x, ())


@emits("sum", "number")
def sum_(call: Call, terms: Sequence[Operand]) -> Value:
    return _unwrapped(call, lambda call: functools.reduce(e.add, map(call.cast, terms)))


def _enter_comparison(name: str) -> None:
    @emits(name, "number")
    def rule(call: Call, x: Operand, y: Operand) -> Value:
        dtype = torch.float64 if e.promoted(x, y).is_floating_point else torch.int64
        return e.compare(name.upper(), call.cast(x, dtype), call.cast(y, dtype))


def _enter_choice(name: str, direction: str) -> None:
    @emits(name, "number")
    def rule(call: Call, x: Operand, y: Operand) -> Value:
        x, y = call.cast(x), call.cast(y)  # Python keeps the first unless the second beats it.
        return e.select(e.compare(direction, y, x), y, x)


def _enter_quotient(name: str, quotient: e.Combine) -> None:
    @emits(name, "number")
    def rule(call: Call, x: Operand, y: Operand) -> Value:
        if isinstance(y, Value) or y == 0:
            call.check(e.not_equal(call.cast(y), 0), ZeroDivisionError, "division by zero")
        if name == "floordiv" and call.dtype == torch.int64:
            wraps = e.both(e.equal(call.cast(x), -(2**63)), e.equal(call.cast(y), -1))
            call.check(e.invert(wraps), OverflowError, _TOO_LARGE)
        return quotient(call.cast(x), call.cast(y))


def _enter_rounding(name: str, operation: str | None) -> None:
    @emits(name, "number")
    def rule(call: Call, x: Operand, digits: int | None = None) -> Value:
        if digits is not None:
            raise Obstructed("Python rounds to digits in decimal; use torch.round on the tensor")
        if not isinstance(x, Value) or not x.dtype.is_floating_point:
            return call.cast(x)
        call.check(e.equal(x, x), ValueError, "cannot convert float NaN to integer")
        fits = e.less(e.apply("abs", x), 2.0**63)
        call.check(fits, OverflowError, "cannot convert an infinite or huge float to an integer")
        return e.apply(operation, x) if operation else x


for _name in logic.COMPARISONS:
    _enter_comparison(_name)
_enter_unary("abs", arithmetic.abs_)
_enter_unary("neg", arithmetic.neg)
_enter_binary("add", arithmetic.add)
_enter_binary("mul", arithmetic.mul)
_enter_binary("sub", arithmetic.sub)
_enter_choice("max", "GT")
_enter_choice("min", "LT")
_enter_quotient("truediv", e.divide)
_enter_quotient("floordiv", arithmetic.floor_divide)
_enter_quotient("mod", arithmetic.modulo)
_enter_rounding("ceil", "ceil")
_enter_rounding("floor", "floor")
_enter_rounding("round", "round_nearest_even")
_enter_rounding("trunc", None)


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
