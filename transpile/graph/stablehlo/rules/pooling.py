"""Pooling over the last two or three axes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, emits
from transpile.graph.stablehlo.layout import broadcast, iota, replaced, reshape, take_along
from transpile.graph.stablehlo.rules.linear import per_axis
from transpile.graph.stablehlo.windows import NO_POSITION, Window, best_with_position, slide

Sizes = Sequence[int]
_LARGEST = best_with_position(largest=True, last_nan=True)


@emits("max_pool2d_with_indices", count=2)
@emits("max_pool3d_with_indices", count=3)
def max_pool(
    call: Call, x: Value, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, count: int
) -> list[Value | None]:
    windows = _windows(count, call, x, size, stride, padding, dilation)
    lowest = e.extreme(x.dtype, False)
    if call.used[1]:
        return [*slide([x, _positions(count, x)], [lowest, NO_POSITION], windows, _LARGEST)]
    return [*slide([x], [lowest], windows, lambda a, b: [e.maximum(a, b)]), None]


@emits("avg_pool2d", count=2)
@emits("avg_pool3d", count=3)
def avg_pool(
    call: Call,
    x: Value,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
    count: int,
) -> Value:
    windows = _windows(count, call, x, size, stride, padding, [1])
    (sums,) = slide([call.widened(x)], [0], windows, lambda a, b: [e.add(a, b)])
    if divisor is not None:
        return e.divide(sums, divisor)
    counts = []
    for axis in range(x.rank - count, x.rank):
        window = windows[axis]
        margin = window.before if counts_padding else 0
        starts = (place * window.stride - window.before for place in range(call.shape[axis]))
        ends = [(max(at, -margin), min(at + window.size, x.shape[axis] + margin)) for at in starts]
        lengths = call.builder.table([stop - start for start, stop in ends])
        counts.append(broadcast(lengths, call.shape, [axis]))
    return e.divide(sums, e.convert(functools.reduce(e.multiply, counts), sums.dtype))


@emits("_adaptive_avg_pool2d", count=2)
@emits("_adaptive_avg_pool3d", count=3)
def adaptive_avg_pool(call: Call, x: Value, count: int) -> Value:
    x = call.widened(x)
    for axis in range(x.rank - count, x.rank):
        spans = _spans(x.shape[axis], call.shape[axis])
        cells = _cells(x, axis, spans)
        lengths = call.builder.table([len(span) for span in spans])
        if len({len(span) for span in spans}) > 1:
            limits = broadcast(lengths, cells.shape, [axis])
            cells = e.select(e.less(iota(call.builder, cells.shape, axis + 1), limits), cells, 0)
        sums = e.total(cells, [axis + 1])
        x = e.divide(sums, broadcast(e.convert(lengths, x.dtype), sums.shape, [axis]))
    return x


@emits("adaptive_max_pool2d", count=2)
@emits("adaptive_max_pool3d", count=3)
def adaptive_max_pool(call: Call, x: Value, count: int) -> list[Value]:
    values, starts = [x, _positions(count, x)], [e.extreme(x.dtype, False), NO_POSITION]
    for axis in range(x.rank - count, x.rank):
        spans = _spans(x.shape[axis], call.shape[axis])
        cells = [_cells(value, axis, spans) for value in values]
        values = e.reduce_together(cells, starts, [axis + 1], _LARGEST)
    return values


def _windows(
    count: int, call: Call, x: Value, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[Window]:
    """The padding at the end is whatever gives the result's size, which takes in `ceil_mode`."""
    windows = [Window()] * (x.rank - count)
    settings = (per_axis(each, count) for each in (size, stride or size, dilation, padding))
    for axis, setting in enumerate(zip(*settings, strict=True), x.rank - count):
        window = Window(*setting)
        reach = (call.shape[axis] - 1) * window.stride + window.span
        after = max(reach - x.shape[axis] - window.before, 0)
        windows.append(dataclasses.replace(window, after=after))
    return windows


def _positions(count: int, x: Value) -> Value:
    plane = x.shape[-count:]
    return broadcast(reshape(iota(x.builder, [math.prod(plane)]), plane), x.shape)


def _spans(length: int, places: int) -> list[range]:
    return [range(at * length // places, -(-(at + 1) * length // places)) for at in range(places)]


def _cells(x: Value, axis: int, spans: Sequence[range]) -> Value:
    """Splits `axis` into the spans and their elements. A short span repeats its last element."""
    width = max(map(len, spans))
    if width * len(spans) == x.shape[axis]:
        return reshape(x, replaced(x.shape, axis, len(spans), width))
    rows = [[*span, *[span[-1]] * (width - len(span))] for span in spans]
    return take_along(x, axis, x.builder.table(rows))
