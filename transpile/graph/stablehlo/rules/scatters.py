"""Writes at an index."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo import layout
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, Obstructed, emits
from transpile.graph.stablehlo.elements import Operand
from transpile.graph.stablehlo.layout import at_least_1d, axis_of, broadcast, put, reshape
from transpile.graph.stablehlo.rules.arithmetic import floor_divide
from transpile.graph.stablehlo.rules.indices import coordinates, is_mask, subscript

_COMBINE: dict[str | None, e.Combine] = {
    None: lambda _, new: new,
    "add": e.add,
    "amax": e.maximum,
    "amin": e.minimum,
    "mean": e.add,
    "multiply": e.multiply,
    "prod": e.multiply,
    "sum": e.add,
}


@emits("index_put")
def index_put(
    call: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    x, values = (call.widened(v) if accumulate else call.cast(v) for v in (x, values))
    combine = _COMBINE["add" if accumulate else None]
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and is_mask(given[0][1]):
        axis, mask = given[0]
        trailing = x.rank - axis - mask.rank
        if all(size == 1 for size in values.shape[: max(values.rank - trailing, 0)]):
            # Every row that the mask picks gets the same values, so their count does not matter.
            when = broadcast(e.convert(mask, torch.bool), x.shape, range(axis, axis + mask.rank))
            return e.select(when, combine(x, _last_axes(values, trailing)), x)
    at = subscript(call, x, indices)
    rest = [size for axis, size in enumerate(x.shape) if axis not in at.axes]
    shape = (*rest[: at.place], *layout.common_shape(at.indices), *rest[at.place :])
    updates = layout.move(broadcast(_last_axes(values, len(shape)), shape), at.place, at.rank, 0)
    return put(x, at.axes, at.indices, updates, combine)


@emits("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
@emits("scatter_add", how="add")
def scatter(
    call: Call,
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    how: str | None = None,
    include_self: bool = True,
) -> Value:
    if not index.count:
        return x
    x, source = at_least_1d(x), call.stored(source)
    if how is not None:
        x, source = call.widened(x), call.widened(source)
    axes, points = range(x.rank), coordinates(call, x, axis_of(x, dim), index)
    shape = points[0].shape
    for axis in range(source.rank):
        source = layout.part(source, axis, range(shape[axis]))

    def write(into: Value, values: Operand, how: str | None) -> Value:
        updates = broadcast(call.cast(values, into.dtype), shape)
        return put(into, axes, points, updates, _COMBINE[how])

    if not include_self:
        neutral = {"amax": e.extreme(x.dtype, False), "amin": e.extreme(x.dtype, True), "prod": 1}
        x = write(x, neutral.get(how or "", 0), None)
    result = write(x, source, how)
    if how == "mean":
        own = broadcast(call.cast(include_self, x.dtype), x.shape)
        counts = e.maximum(write(own, 1, "add"), 1)
        result = (e.divide if x.dtype.is_floating_point else floor_divide)(result, counts)
    return reshape(result, call.shape)


@emits("histc")
def histc(call: Call, x: Value, bins: int, low: float, high: float) -> Value:
    if low == high:
        raise Obstructed("its range would depend on data; pass `min` and `max`")
    x = reshape(call.widened(x), [x.count])
    places = e.divide(e.multiply(e.subtract(x, low), bins), high - low)
    inside = e.convert(e.both(e.at_most(low, x), e.at_most(x, high)), torch.int64)
    index = e.multiply(e.minimum(e.convert(places, torch.int64), bins - 1), inside)
    return put(broadcast(call.cast(0, torch.int64), [bins]), [0], [index], inside, e.add)


def _last_axes(x: Value, count: int) -> Value:
    return reshape(x, x.shape[max(x.rank - count, 0) :])
