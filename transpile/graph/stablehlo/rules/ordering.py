"""Sorting and searching. To torch, NaN is larger than every number, and the zeros are equal."""

from __future__ import annotations

import math

import torch

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo import layout
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, emits
from transpile.graph.stablehlo.elements import Operand
from transpile.graph.stablehlo.layout import at_least_1d, axis_of, broadcast, iota, part, reshape
from transpile.graph.stablehlo.rules.indices import coordinates
from transpile.graph.stablehlo.windows import NO_POSITION, best_with_position, prefixes, slide


@emits("max.dim", largest=True)
@emits("min.dim", largest=False)
def best(call: Call, x: Value, dim: int | None, largest: bool) -> list[Value]:
    x = reshape(x, [x.count]) if dim is None else at_least_1d(x)
    axis, starts = axis_of(x, dim or 0), [e.extreme(x.dtype, not largest), NO_POSITION]
    values = [x, iota(call.builder, x.shape, axis)]
    found = e.reduce_together(values, starts, [axis], best_with_position(largest))
    return [reshape(value, call.shape) for value in found]


@emits("argmax", largest=True)
@emits("argmin", largest=False)
def position(call: Call, x: Value, dim: int | None, largest: bool) -> Value:
    return best(call, x, dim, largest)[1]


@emits("cummax", largest=True)
@emits("cummin", largest=False)
def best_so_far(call: Call, x: Value, dim: int, largest: bool) -> list[Value]:
    x, axis = at_least_1d(x), axis_of(x, dim)
    values = [x, iota(call.builder, x.shape, axis)]
    starts = [e.extreme(x.dtype, not largest), -1]
    latest = best_with_position(largest, last_nan=True, last_equal=True)
    return [reshape(v, call.shape) for v in slide(values, starts, prefixes(x, axis), latest)]


@emits("sort")
def sort(call: Call, x: Value, dim: int, descending: bool) -> list[Value]:
    if not x.rank:
        return [x, call.cast(0, torch.int64)]
    axis = axis_of(x, dim)
    with call.builder.block([(x.dtype, ())] * 2 + [(torch.int64, ())] * 2) as precedes:
        a, b = precedes.arguments[1::-1] if descending else precedes.arguments[:2]
        precedes.results.append(e.either(e.less(a, b), e.both(e.equal(a, a), e.is_nan(b))))
    return call.builder.many(
        "sort",
        [x, iota(call.builder, x.shape, axis)],
        [(x.dtype, x.shape), (torch.int64, x.shape)],
        {"dimension": f"{axis} : i64", "is_stable": "true"},
        [precedes],
    )


@emits("sort.stable")
def stable_sort(call: Call, x: Value, stable: bool, dim: int, descending: bool) -> list[Value]:
    return sort(call, x, dim, descending)


@emits("topk")
def topk(call: Call, x: Value, k: int, dim: int, largest: bool) -> list[Value]:
    ordered = sort(call, x, dim, largest)
    return [part(value, axis_of(x, dim), range(k)) for value in ordered] if x.rank else ordered


@emits("kthvalue")
def kthvalue(call: Call, x: Value, k: int, dim: int) -> list[Value]:
    ordered = sort(call, at_least_1d(x), dim, descending=False)
    return [reshape(part(v, axis_of(x, dim), range(k - 1, k)), call.shape) for v in ordered]


@emits("median.dim")
def median(call: Call, x: Value, dim: int) -> list[Value]:
    x, axis = at_least_1d(x), axis_of(x, dim)
    value, place = kthvalue(call, x, (x.shape[axis] + 1) // 2, dim)
    largest, first_nan = best(call, x, dim, largest=True)
    has_nan = e.is_nan(largest)
    return [e.select(has_nan, largest, value), e.select(has_nan, first_nan, place)]


@emits("median")
def median_of_all(call: Call, x: Value) -> Value:
    if not x.count:
        return call.cast(math.nan)
    return median(call, reshape(x, [x.count]), 0)[0]


@emits("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    call: Call,
    edges: Value,
    x: Operand,
    as_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    dtype = e.promoted(edges, x)
    edges, x = call.cast(edges, dtype), call.cast(x, dtype)
    if not edges.count:
        return broadcast(call.cast(0), call.shape)
    last, size = edges.rank - 1, edges.shape[-1]
    if sorter is not None:
        edges = layout.take(edges, range(edges.rank), coordinates(call, edges, last, sorter))
    # torch's own bisection, step for step, so that NaN among the edges has the same effect.
    low, high = (broadcast(call.cast(end, torch.int64), x.shape) for end in (0, size))
    rows = [iota(call.builder, x.shape, axis) for axis in range(last)]
    for _ in range(size.bit_length()):
        middle = e.apply("shift_right_logical", e.add(low, high), 1)
        edge = layout.take(edges, range(edges.rank), [*rows, middle])
        is_beyond = e.compare("GT" if right or side == "right" else "GE", edge, x)
        goes_up = e.both(e.invert(is_beyond), e.less(low, high))
        low, high = e.select(goes_up, e.add(middle, 1), low), e.select(goes_up, high, middle)
    return low


@emits("bucketize.Tensor bucketize.Scalar")
def bucketize(call: Call, x: Operand, edges: Value, as_int32: bool, right: bool) -> Value:
    return searchsorted(call, edges, x, as_int32, right)
