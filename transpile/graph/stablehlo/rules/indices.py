"""Prepares indices. StableHLO clamps or skips one that is out of range, where torch raises."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, Obstructed
from transpile.graph.stablehlo.layout import at_least_1d, common_shape, iota


def checked(
    call: Call, x: Value, axis: int, index: e.Operand, error: type[Exception], wraps: bool = False
) -> Value:
    """Only an index that `wraps` may count from the end."""
    size, index = x.shape[axis], call.cast(index, torch.int64)
    inside = e.both(e.at_most(-size if wraps else 0, index), e.less(index, size))
    call.check(inside, error, f"index is out of bounds for dimension {axis} with size {size}")
    return e.select(e.less(index, 0), e.add(index, size), index) if wraps else index


def coordinates(call: Call, x: Value, axis: int, index: Value) -> list[Value]:
    """For `gather` and `scatter`: `index` along `axis`, and its own position along the others."""
    index = checked(call, x, axis, at_least_1d(index), RuntimeError)
    return [index if at == axis else iota(call.builder, index.shape, at) for at in range(x.rank)]


def is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@dataclass(frozen=True)
class Subscript:
    """What `x[a, :, b]` comes to."""

    axes: list[int]
    indices: list[Value]
    rank: int
    """How many axes the indices have together."""
    place: int
    """Where those axes go: where they were if the indices are neighbours, otherwise first."""


def subscript(call: Call, x: Value, indices: Sequence[Value | None]) -> Subscript:
    if any(map(is_mask, indices)):
        raise Obstructed("the count of elements that a mask picks depends on data; use torch.where")
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes, shape = list(given), common_shape(list(given.values()))
    if 0 in shape:  # Nothing is indexed, so nothing is out of range.
        ready = [call.cast(index, torch.int64) for index in given.values()]
    else:
        ready = [checked(call, x, axis, given[axis], IndexError, wraps=True) for axis in axes]
    are_neighbours = axes[-1] - axes[0] == len(axes) - 1
    return Subscript(axes, ready, len(shape), axes[0] if are_neighbours else 0)
