"""Views whose elements lie at a stride from each other, which become gathers."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo import layout
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, Obstructed, emits
from transpile.graph.stablehlo.layout import axis_of, iota, reshape


@emits("unfold")
def unfold(call: Call, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.rank:
        return reshape(x, call.shape)
    axis = axis_of(x, dim)
    windows = layout.take_along(x, axis, _offsets(call, (call.shape[axis], size), (step, 1), 0))
    return layout.move(windows, axis + 1, 1, x.rank)


@emits("diagonal")
def diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    taken = layout.take(x, *_diagonal(call, x, call.shape[-1], offset, first, second))
    return layout.move(taken, 0, 1, taken.rank - 1)


@emits("diagonal_scatter")
def diagonal_scatter(
    call: Call, x: Value, source: Value, offset: int, first: int, second: int
) -> Value:
    axes, indices = _diagonal(call, x, source.shape[-1], offset, first, second)
    return layout.put(x, axes, indices, layout.move(call.cast(source), source.rank - 1, 1, 0))


@emits("as_strided")
def as_strided(
    call: Call, x: Value, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> Value:
    order, start = _in_memory(call, x, shape, strides, offset)
    memory = reshape(layout.transpose(x, order), [x.count])
    if _is_packed(shape, strides):
        count = _reach(shape, strides) + 1
        return reshape(layout.part(memory, 0, range(start, start + count)), shape)
    return layout.take(memory, [0], [_offsets(call, shape, strides, start)])


@emits("as_strided_scatter")
def as_strided_scatter(
    call: Call,
    x: Value,
    source: Value,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int | None,
) -> Value:
    if not source.count:
        return x
    order, start = _in_memory(call, x, shape, strides, offset)
    ordered = layout.transpose(x, order)
    index = _offsets(call, shape, strides, start)
    memory = layout.put(reshape(ordered, [x.count]), [0], [index], call.cast(source))
    return layout.transpose(reshape(memory, ordered.shape), [*map(order.index, range(x.rank))])


def _diagonal(
    call: Call, x: Value, length: int, offset: int, first: int, second: int
) -> tuple[list[int], list[Value]]:
    starts = {axis_of(x, first): max(-offset, 0), axis_of(x, second): max(offset, 0)}
    axes = sorted(starts)
    return axes, [_offsets(call, [length], [1], starts[axis]) for axis in axes]


def _offsets(call: Call, shape: Sequence[int], strides: Sequence[int], start: int) -> Value:
    index = call.builder.table(start)
    for axis, stride in enumerate(strides):
        index = e.add(index, e.multiply(iota(call.builder, shape, axis), stride))
    return index


def _in_memory(
    call: Call, x: Value, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> tuple[list[int], int]:
    """The order of the axes of `x` in memory, and where in `x` the view starts."""
    if (known := call.input_types[0]._layout) is not None:
        own_strides, own_offset = known
        order = sorted(range(x.rank), key=lambda axis: -own_strides[axis])
        start = 0 if offset is None else offset - own_offset
        is_inside = start >= 0 and start + _reach(shape, strides) < x.count
        if is_inside and _is_packed([x.shape[a] for a in order], [own_strides[a] for a in order]):
            return order, start
    raise Obstructed("it may read memory outside its tensor; call `clone()` on the tensor first")


def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _is_packed(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return torch.empty_strided(shape, strides, device="meta").is_contiguous()
