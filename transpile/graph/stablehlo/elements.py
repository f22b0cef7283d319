"""StableHLO operations on elements. Operands broadcast, and a number takes the others' dtype."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from transpile.graph.stablehlo.builder import Builder, Value
from transpile.graph.stablehlo.layout import broadcast, combiner, common_shape
from transpile.graph.stablehlo.syntax import SIGNED, Number, array

Operand: TypeAlias = Value | Number
Combine: TypeAlias = Callable[[Value, Value], Value]


def convert(x: Value, dtype: torch.dtype) -> Value:
    if x.dtype == dtype:
        return x
    if dtype == torch.bool:
        return not_equal(x, 0)
    if x.dtype.is_complex and not dtype.is_complex:
        return convert(to_real("real", x), dtype)
    if x.dtype.is_floating_point and is_whole(dtype) and dtype.itemsize < 4:
        x = convert(x, torch.int64)  # torch wraps, where StableHLO would saturate.
    return x.builder.one("convert", [x], dtype, x.shape)


def is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def to_real(name: str, x: Value) -> Value:
    """A function from complex numbers to real ones."""
    return x.builder.one(name, [x], x.dtype.to_real(), x.shape)


def as_value(builder: Builder, x: Operand, dtype: torch.dtype) -> Value:
    return convert(x, dtype) if isinstance(x, Value) else builder.scalar(x, dtype)


def working(dtype: torch.dtype) -> torch.dtype:
    """The dtype to calculate in. torch widens 16-bit floats, and rounds once at the end."""
    widened = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.bool: torch.int64}
    return widened.get(dtype, dtype)


def promoted(first: Operand, second: Operand) -> torch.dtype:
    def stand_in(x: Operand) -> torch.Tensor | Number:
        if not isinstance(x, Value):
            return x
        if x.is_number:
            return {torch.bool: True, torch.int64: 1}.get(x.dtype, 1.0)
        return torch.empty(x.shape, dtype=x.dtype, device="meta")

    return torch.result_type(stand_in(first), stand_in(second))


def extreme(dtype: torch.dtype, largest: bool) -> Number:
    if dtype == torch.bool:
        return largest
    if dtype.is_floating_point:
        return math.inf if largest else -math.inf
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def apply(name: str, *operands: Operand) -> Value:
    values = _aligned(operands)
    return values[0].builder.one(name, values, values[0].dtype, values[0].shape)


def compare(direction: str, first: Operand, second: Operand) -> Value:
    x, y = _aligned([first, second])
    spelt = f"#stablehlo<comparison_direction {direction}>"
    return x.builder.one("compare", [x, y], torch.bool, x.shape, comparison_direction=spelt)


def select(when: Value, first: Operand, second: Operand) -> Value:
    x, y = _aligned([first, second])
    shape = common_shape([when, x])
    operands = [broadcast(value, shape) for value in (when, x, y)]
    return x.builder.one("select", operands, x.dtype, shape)


add = functools.partial(apply, "add")
subtract = functools.partial(apply, "subtract")
multiply = functools.partial(apply, "multiply")
divide = functools.partial(apply, "divide")
maximum = functools.partial(apply, "maximum")
minimum = functools.partial(apply, "minimum")
both = functools.partial(apply, "and")
either = functools.partial(apply, "or")
invert = functools.partial(apply, "not")
equal = functools.partial(compare, "EQ")
not_equal = functools.partial(compare, "NE")
less = functools.partial(compare, "LT")
at_most = functools.partial(compare, "LE")


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def has_sign(x: Value) -> Value:
    """True of -0.0 too."""
    if x.dtype.is_floating_point:
        x = x.builder.one("bitcast_convert", [x], SIGNED[x.dtype.itemsize], x.shape)
    return less(x, 0)


def reduce_together(
    values: Sequence[Value],
    starts: Sequence[Number],
    axes: Sequence[int],
    combine: Callable[..., Sequence[Value]],
) -> list[Value]:
    if not axes:
        return list(values)
    builder = values[0].builder
    shape = tuple(size for axis, size in enumerate(values[0].shape) if axis not in axes)
    first = [builder.scalar(n, value.dtype) for n, value in zip(starts, values, strict=True)]
    types = [(value.dtype, shape) for value in values]
    attributes = {"dimensions": array(sorted(axes))}
    return builder.many("reduce", [*values, *first], types, attributes, [combiner(values, combine)])


def reduce(x: Value, start: Number, axes: Sequence[int], combine: Combine) -> Value:
    return reduce_together([x], [start], axes, lambda a, b: [combine(a, b)])[0]


def total(x: Value, axes: Sequence[int]) -> Value:
    return reduce(x, 0, axes, add)


def _aligned(operands: Sequence[Operand]) -> list[Value]:
    like = next(operand for operand in operands if isinstance(operand, Value))
    values = [x if isinstance(x, Value) else like.builder.scalar(x, like.dtype) for x in operands]
    if any(value.dtype != like.dtype for value in values):
        raise TypeError(f"operands differ in dtype: {[value.type for value in values]}")
    if all(value.shape == like.shape for value in values):
        return values
    shape = common_shape(values)
    return [broadcast(value, shape) for value in values]
