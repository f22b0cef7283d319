"""Reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, emits
from transpile.graph.stablehlo.layout import axis_of, broadcast, reshape
from transpile.graph.stablehlo.windows import running

Dims: TypeAlias = Sequence[int] | int | None


def axes_of(x: Value, dims: Dims) -> list[int]:
    """To torch, an empty list means every axis."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(axis_of(x, dim) for dim in dims) if dims and x.rank else list(range(x.rank))


@emits("sum.dim_IntList")
def sum_(call: Call, x: Value, dims: Dims) -> Value:
    return reshape(e.total(call.widened(x), axes_of(x, dims)), call.shape)


@emits("mean.dim")
@emits("mean", dims=None)
def mean(call: Call, x: Value, dims: Dims) -> Value:
    return reshape(_mean(call.widened(x), axes_of(x, dims)), call.shape)


@emits("prod.dim_int")
@emits("prod", dim=None)
def prod(call: Call, x: Value, dim: Dims) -> Value:
    return reshape(e.reduce(call.widened(x), 1, axes_of(x, dim), e.multiply), call.shape)


@emits("amax max", largest=True)
@emits("amin min", largest=False)
def extreme(call: Call, x: Value, dims: Dims = None, *, largest: bool) -> Value:
    start, combine = e.extreme(x.dtype, not largest), e.maximum if largest else e.minimum
    return reshape(e.reduce(x, start, axes_of(x, dims), combine), call.shape)


@emits("any any.dim any.dims")
def any_(call: Call, x: Value, dims: Dims = None) -> Value:
    axes = [] if dims == () else axes_of(x, dims)  # Here alone, an empty list means no axis.
    return reshape(e.reduce(e.convert(x, torch.bool), False, axes, e.either), call.shape)


@emits("var_mean.correction")
def var_mean(call: Call, x: Value, dims: Dims, correction: float | None) -> list[Value]:
    x, axes = call.widened(x), axes_of(x, dims)
    centre = _mean(x, axes)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    deviation = e.subtract(x, broadcast(centre, x.shape, kept))
    freedom = max(_count(x, axes) - (1 if correction is None else correction), 0)
    variance = e.divide(e.total(e.multiply(deviation, deviation), axes), freedom)
    return [reshape(variance, call.shape), reshape(centre, call.shape)]


@emits("var.correction")
def var(call: Call, x: Value, dims: Dims, correction: float | None) -> Value:
    return var_mean(call, x, dims, correction)[0]


def _add_logarithms(a: Value, b: Value) -> Value:
    low, high = e.minimum(a, b), e.maximum(a, b)
    gap = e.select(e.equal(low, high), 0, e.subtract(low, high))  # Two infinities give NaN.
    return e.add(high, e.apply("log_plus_one", e.apply("exponential", gap)))


@emits("cumsum", start=0, combine=e.add)
@emits("cumprod", start=1, combine=e.multiply)
@emits("logcumsumexp", start=-math.inf, combine=_add_logarithms)
def scan(call: Call, x: Value, dim: int, start: float, combine: e.Combine) -> Value:
    return running(call.widened(x), start, axis_of(x, dim), combine) if x.rank else x


def _count(x: Value, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean(x: Value, axes: Sequence[int]) -> Value:
    return e.divide(e.total(x, axes), _count(x, axes))
