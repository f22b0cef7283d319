"""Reads at an index."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo import layout
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, emits
from transpile.graph.stablehlo.elements import Operand
from transpile.graph.stablehlo.layout import at_least_1d, axis_of, reshape, take_along
from transpile.graph.stablehlo.rules.indices import checked, coordinates, subscript
from transpile.graph.stablehlo.windows import running


@emits("select.int")
def select(call: Call, x: Value, dim: int, index: Operand) -> Value:
    axis = axis_of(x, dim)
    if isinstance(index, Value):
        return take_along(x, axis, checked(call, x, axis, index, IndexError, wraps=True))
    at = int(index) % x.shape[axis]
    return reshape(layout.part(x, axis, range(at, at + 1)), call.shape)


@emits("embedding")
def embedding(call: Call, weight: Value, index: Value) -> Value:
    return take_along(weight, 0, checked(call, weight, 0, index, IndexError))


@emits("index_select")
def index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    x, axis = at_least_1d(x), axis_of(x, dim)
    return reshape(take_along(x, axis, checked(call, x, axis, index, IndexError)), call.shape)


@emits("gather")
def gather(call: Call, x: Value, dim: int, index: Value) -> Value:
    x, axis = at_least_1d(x), axis_of(x, dim)
    return reshape(layout.take(x, range(x.rank), coordinates(call, x, axis, index)), call.shape)


@emits("index.Tensor")
def index_(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    at = subscript(call, x, indices)
    return layout.move(layout.take(x, at.axes, at.indices), 0, at.rank, at.place)


@emits("masked_scatter")
def masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Value:
    mask = layout.broadcast(mask, call.shape)
    counts = running(reshape(e.convert(mask, torch.int64), [mask.count]), 0, 0, e.add)
    message = "the source has fewer elements than the mask has ones"
    call.check(e.at_most(counts, source.count), RuntimeError, message)
    if not source.count:
        return layout.broadcast(x, call.shape)
    taken = layout.take(reshape(source, [source.count]), [0], [e.subtract(counts, 1)])
    return e.select(mask, reshape(taken, call.shape), x)


@emits("repeat_interleave.Tensor")
def repeat_interleave(call: Call, repeats: Value) -> Value:
    repeats, (size,) = e.convert(repeats, torch.int64), call.shape
    call.check(e.at_most(0, repeats), RuntimeError, "repeats cannot be negative")
    call.check(e.equal(e.total(repeats, [0]), size), RuntimeError, f"repeats must sum to {size}")
    places = layout.iota(call.builder, (size, repeats.count))
    passed = e.at_most(running(repeats, 0, 0, e.add), places)
    return e.total(e.convert(passed, torch.int64), [1])
