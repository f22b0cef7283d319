"""Views, joins and splits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from transpile.graph.stablehlo import layout
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, Obstructed, emits
from transpile.graph.stablehlo.elements import Operand
from transpile.graph.stablehlo.layout import axis_of, broadcast, part, reshape


@emits("view squeeze.dim squeeze.dims unsqueeze")
def view(call: Call, x: Value) -> Value:
    return reshape(x, call.shape)


@emits("view.dtype")
def view_as_dtype(call: Call, x: Value) -> Value:
    if x.dtype == call.dtype:
        return x
    if torch.bool in (x.dtype, call.dtype):
        raise Obstructed("a bool has one bit in StableHLO, and cannot be reinterpreted")
    old, new = x.dtype.itemsize, call.dtype.itemsize
    if old < new:
        x = reshape(x, (*call.shape, new // old))
    shape = (*x.shape, old // new) if old > new else call.shape
    return reshape(call.builder.one("bitcast_convert", [x], call.dtype, shape), call.shape)


@emits("permute")
def permute(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return layout.transpose(x, [axis_of(x, dim) for dim in dims])


@emits("broadcast_in_dim", "prims")
@emits("expand", shape=None, axes=None)
def expand(call: Call, x: Value, shape: object, axes: Sequence[int] | None) -> Value:
    return broadcast(x, call.shape, axes)


@emits("repeat")
def repeat(call: Call, x: Value, times: Sequence[int]) -> Value:
    sizes = (1,) * (len(times) - x.rank) + x.shape
    spread = [size for pair in zip(times, sizes, strict=True) for size in pair]
    return reshape(broadcast(reshape(x, sizes), spread, range(1, len(spread), 2)), call.shape)


@emits("flip")
def flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return layout.reverse(x, sorted(axis_of(x, dim) for dim in dims)) if x.rank else x


@emits("slice.Tensor")
def slice_(call: Call, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    return part(x, axis_of(x, dim), range(x.shape[dim])[start:end:step])


@emits("slice_scatter")
def slice_scatter(
    call: Call, x: Value, source: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    axis, source = axis_of(x, dim), call.cast(source)
    span = range(x.shape[axis])[start:end:step]
    if not span:
        return x
    source = broadcast(source, layout.replaced(x.shape, axis, len(span)))
    if step != 1:
        index = call.builder.table(span)
        return layout.put(x, [axis], [index], layout.move(source, axis, 1, 0))
    before, after = range(span.start), range(span.stop, x.shape[axis])
    return cat(call, [part(x, axis, before), source, part(x, axis, after)], axis)


@emits("split_with_sizes")
def split(call: Call, x: Value, sizes: Sequence[int], dim: int) -> list[Value]:
    edges = itertools.accumulate(sizes, initial=0)
    return [part(x, axis_of(x, dim), range(*span)) for span in itertools.pairwise(edges)]


@emits("cat")
def cat(call: Call, tensors: Sequence[Value], dim: int) -> Value:
    return layout.concatenate([call.cast(x) for x in tensors if x.count], dim % len(call.shape))


@emits("constant_pad_nd")
def constant_pad(call: Call, x: Value, amounts: Sequence[int], filler: Operand) -> Value:
    edges = list(zip(amounts[::2], amounts[1::2], strict=True))
    return layout.pad(x, call.stored(filler), [(0, 0)] * (x.rank - len(edges)) + edges[::-1])
