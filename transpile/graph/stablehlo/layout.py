"""StableHLO operations that move elements and leave their values alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from transpile.graph.stablehlo.builder import Block, Builder, Value
from transpile.graph.stablehlo.syntax import Shape, array


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.rank, 1)


def replaced(shape: Sequence[int], axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def common_shape(values: Sequence[Value]) -> Shape:
    return tuple(torch.broadcast_shapes(*(value.shape for value in values)))


def reshape(x: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    return x if x.shape == shape else x.builder.one("reshape", [x], x.dtype, shape)


def at_least_1d(x: Value) -> Value:
    return reshape(x, x.shape or (1,))


def broadcast(x: Value, shape: Sequence[int], axes: Sequence[int] | None = None) -> Value:
    """`axes` says where each axis of `x` goes. By default they are the last."""
    shape = tuple(shape)
    if x.shape == shape:
        return x
    placed = array(range(len(shape) - x.rank, len(shape)) if axes is None else axes)
    return x.builder.one("broadcast_in_dim", [x], x.dtype, shape, broadcast_dimensions=placed)


def transpose(x: Value, order: Sequence[int]) -> Value:
    if list(order) == list(range(x.rank)):
        return x
    shape = tuple(x.shape[axis] for axis in order)
    return x.builder.one("transpose", [x], x.dtype, shape, permutation=array(order))


def move(x: Value, start: int, count: int, to: int) -> Value:
    """Moves `count` neighbouring axes, so that the first of them becomes axis `to`."""
    moved = range(start, start + count)
    rest = [axis for axis in range(x.rank) if axis not in moved]
    return transpose(x, [*rest[:to], *moved, *rest[to:]])


def reverse(x: Value, axes: Sequence[int]) -> Value:
    return x.builder.one("reverse", [x], x.dtype, x.shape, dimensions=array(axes)) if axes else x


def part(x: Value, axis: int, span: range) -> Value:
    if span == range(x.shape[axis]):
        return x
    start, stop = (span[0], span[-1] + 1) if span else (0, 0)
    return x.builder.one(
        "slice",
        [x],
        x.dtype,
        replaced(x.shape, axis, len(span)),
        start_indices=array(replaced([0] * x.rank, axis, start)),
        limit_indices=array(replaced(x.shape, axis, stop)),
        strides=array(replaced([1] * x.rank, axis, span.step if len(span) > 1 else 1)),
    )


def concatenate(values: Sequence[Value], axis: int) -> Value:
    first = values[0]
    if len(values) == 1:
        return first
    shape = replaced(first.shape, axis, sum(value.shape[axis] for value in values))
    return first.builder.one("concatenate", values, first.dtype, shape, dimension=f"{axis} : i64")


def pad(x: Value, filler: Value, edges: Sequence[tuple[int, int]]) -> Value:
    """A negative amount cuts. That is a slice here, since not all of XLA takes it as padding."""
    added = [(max(low, 0), max(high, 0)) for low, high in edges]
    if any(map(any, added)):
        x = x.builder.one(
            "pad",
            [x, filler],
            x.dtype,
            tuple(size + sum(edge) for size, edge in zip(x.shape, added, strict=True)),
            edge_padding_low=array(low for low, _ in added),
            edge_padding_high=array(high for _, high in added),
            interior_padding=array([0] * x.rank),
        )
    for axis, (low, high) in enumerate(edges):
        x = part(x, axis, range(max(-low, 0), x.shape[axis] + min(high, 0)))
    return x


def iota(builder: Builder, shape: Sequence[int], axis: int = 0) -> Value:
    return builder.one("iota", [], torch.int64, tuple(shape), iota_dimension=f"{axis} : i64")


def take(x: Value, axes: Sequence[int], indices: Sequence[Value]) -> Value:
    """Indexes ascending `axes`. The result has the indices' axes, then the others of `x`."""
    points = _points(indices)
    batch = points.shape[:-1]
    rest = [size for axis, size in enumerate(x.shape) if axis not in axes]
    numbers = (
        f"offset_dims = {list(range(len(batch), len(batch) + len(rest)))}, "
        f"collapsed_slice_dims = {list(axes)}, start_index_map = {list(axes)}, "
        f"index_vector_dim = {len(batch)}"
    )
    return x.builder.one(
        "gather",
        [x, points],
        x.dtype,
        (*batch, *rest),
        dimension_numbers=f"#stablehlo.gather<{numbers}>",
        slice_sizes=array(1 if axis in axes else size for axis, size in enumerate(x.shape)),
    )


def take_along(x: Value, axis: int, index: Value) -> Value:
    """Puts the axes of `index` in place of `axis`."""
    return move(take(x, [axis], [index]), 0, index.rank, axis)


def put(
    x: Value,
    axes: Sequence[int],
    indices: Sequence[Value],
    updates: Value,
    combine: Callable[[Value, Value], Value] = lambda _, new: new,
) -> Value:
    """The inverse of `take`, whose result `updates` is shaped like."""
    if not updates.count:
        return x
    points = _points(indices)
    numbers = (
        f"update_window_dims = {list(range(points.rank - 1, updates.rank))}, "
        f"inserted_window_dims = {list(axes)}, scatter_dims_to_operand_dims = {list(axes)}, "
        f"index_vector_dim = {points.rank - 1}"
    )
    attributes = {"scatter_dimension_numbers": f"#stablehlo.scatter<{numbers}>"}
    region = combiner([x], lambda old, new: [combine(old, new)])
    types = [(x.dtype, x.shape)]
    return x.builder.many("scatter", [x, points, updates], types, attributes, [region])[0]


def combiner(values: Sequence[Value], combine: Callable[..., Sequence[Value]]) -> Block:
    """A region that takes one element of each value, then another of each."""
    with values[0].builder.block([(value.dtype, ()) for value in values] * 2) as block:
        block.results += combine(*block.arguments)
    return block


def _points(indices: Sequence[Value]) -> Value:
    shape = common_shape(indices)
    columns = [broadcast(index, shape) for index in indices]
    return concatenate([reshape(column, (*shape, 1)) for column in columns], len(shape))
