"""Sums, products, quotients and powers of elements."""

from __future__ import annotations

import torch

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, emits
from transpile.graph.stablehlo.elements import Operand
from transpile.graph.stablehlo.layout import broadcast


def scaled(call: Call, x: Operand, factor: Operand) -> Value:
    return call.widened(x) if factor == 1 else e.multiply(call.widened(x), call.widened(factor))


@emits("add.Tensor add.Scalar")
def add(call: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return e.add(call.widened(x), scaled(call, y, alpha))


@emits("sub.Tensor sub.Scalar")
def sub(call: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return e.subtract(call.widened(x), scaled(call, y, alpha))


@emits("mul.Tensor mul.Scalar")
def mul(call: Call, x: Operand, y: Operand) -> Value:
    return e.multiply(call.widened(x), call.widened(y))


@emits("neg _neg_view")
def neg(call: Call, x: Operand) -> Value:
    return e.apply("negate", call.widened(x))


@emits("abs")
def abs_(call: Call, x: Operand) -> Value:
    if isinstance(x, Value) and x.dtype.is_complex:
        return e.to_real("abs", x)
    return e.apply("abs", call.widened(x)) if call.dtype.is_signed else call.cast(x)


@emits("sign")
def sign(call: Call, x: Value) -> Value:
    x = call.widened(x)  # StableHLO's own keeps NaN and -0.0, where torch gives 0.
    return e.subtract(e.convert(e.less(0, x), x.dtype), e.convert(e.less(x, 0), x.dtype))


@emits("copysign.Tensor copysign.Scalar")
def copysign(call: Call, x: Operand, y: Operand) -> Value:
    return _with_sign(call.widened(x), call.widened(y))


@emits("reciprocal")
def reciprocal(call: Call, x: Value) -> Value:
    return e.divide(1, call.widened(x))


@emits("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def div(call: Call, x: Operand, y: Operand, mode: str | None = None) -> Value:
    x, y = call.widened(x), _divisor(call, y)
    if mode == "floor":
        return floor_divide(x, y)
    quotient = e.divide(x, y)
    return truncated(call.widened(quotient)) if mode == "trunc" else quotient


@emits("fmod.Tensor fmod.Scalar")
def fmod(call: Call, x: Operand, y: Operand) -> Value:
    return e.apply("remainder", call.widened(x), _divisor(call, _rounded(call, y)))


@emits("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def remainder(call: Call, x: Operand, y: Operand) -> Value:
    return modulo(call.widened(call.cast(x)), _divisor(call, _rounded(call, y)))


@emits("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def pow_(call: Call, x: Operand, exponent: Operand) -> Value:
    x = call.widened(x)
    if not isinstance(exponent, Value) and exponent in (0, 1, 2, 3):
        power = broadcast(call.widened(1), x.shape) if exponent == 0 else x
        for _ in range(1, int(exponent)):
            power = e.multiply(power, x)
        return power
    if not call.dtype.is_floating_point:
        if isinstance(exponent, Value) and exponent.is_number:
            message = "integers to negative integer powers are not allowed"
            call.check(e.at_most(0, call.cast(exponent, torch.int64)), RuntimeError, message)
        return _integer_power(x, call.widened(exponent))
    if exponent in (0.5, -0.5) and call.dtype != torch.float16:
        # As torch does. A root differs from the power at -0.0 and at minus infinity.
        return e.apply("sqrt" if exponent == 0.5 else "rsqrt", x)
    return e.apply("power", x, call.widened(_rounded(call, exponent)))


@emits("hypot")
def hypot(call: Call, x: Value, y: Value) -> Value:
    x, y = abs_(call, x), abs_(call, y)
    large, small = e.maximum(x, y), e.minimum(x, y)
    ratio = e.divide(small, e.select(e.equal(large, 0), 1, large))
    length = e.multiply(large, e.apply("sqrt", e.add(1, e.multiply(ratio, ratio))))
    infinity = float("inf")
    return e.select(e.either(e.equal(x, infinity), e.equal(y, infinity)), infinity, length)


def truncated(x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return x
    return e.select(e.less(x, 0), e.apply("ceil", x), e.apply("floor", x))


def modulo(x: Value, y: Value) -> Value:
    left = e.apply("remainder", x, y)
    return e.select(_falls_short(left, y), e.add(left, y), left)


def floor_divide(x: Value, y: Value) -> Value:
    """Python's `//`. For floats that is not the floor of the rounded quotient: 1 // 0.1 is 9."""
    left = e.apply("remainder", x, y)
    short = e.convert(_falls_short(left, y), x.dtype)
    if not x.dtype.is_floating_point:
        return e.subtract(e.divide(x, y), short)
    nearly = e.subtract(e.divide(e.subtract(x, left), y), short)
    floor = e.apply("floor", nearly)
    whole = e.select(e.less(0.5, e.subtract(nearly, floor)), e.add(floor, 1), floor)
    quotient = e.divide(x, y)
    whole = e.select(e.equal(nearly, 0), _with_sign(whole, quotient), whole)
    return e.select(e.equal(y, 0), quotient, whole)


def _falls_short(left: Value, y: Value) -> Value:
    return e.both(e.not_equal(left, 0), e.not_equal(e.less(left, 0), e.less(y, 0)))


def _with_sign(x: Value, of: Value) -> Value:
    size = e.apply("abs", x)
    return e.select(e.has_sign(of), e.apply("negate", size), size)


def _rounded(call: Call, x: Operand) -> Operand:
    """Some kernels round a number to 16 bits before they widen it."""
    return call.cast(x) if call.dtype in (torch.float16, torch.bfloat16) else x


def _divisor(call: Call, y: Operand) -> Value:
    divisor = call.widened(y)
    if e.is_whole(call.dtype) and (isinstance(y, Value) or y == 0):
        call.check(e.not_equal(divisor, 0), RuntimeError, "ZeroDivisionError")
    return divisor


def _integer_power(base: Value, exponent: Value) -> Value:
    """By squaring. XLA's own looks at only six bits of the exponent."""
    power, square = base.builder.scalar(1, base.dtype), base
    for bit in range(base.dtype.itemsize * 8 - base.dtype.is_signed):
        power = e.select(e.equal(e.both(exponent, 1 << bit), 0), power, e.multiply(power, square))
        square = e.multiply(square, square)
    is_fraction = e.both(e.less(exponent, 0), e.both(e.not_equal(base, 1), e.not_equal(base, -1)))
    return e.select(is_fraction, 0, power)
