"""Reductions over sliding windows, and over values that carry their positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.layout import combiner, replaced
from transpile.graph.stablehlo.syntax import Number, array, pairs

NO_POSITION = 2**63 - 1


@dataclass(frozen=True)
class Window:
    """Along one axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def places(self, length: int) -> int:
        return (length + self.before + self.after - self.span) // self.stride + 1


def slide(
    values: Sequence[Value],
    starts: Sequence[Number],
    windows: Sequence[Window],
    combine: Callable[..., Sequence[Value]],
) -> list[Value]:
    builder = values[0].builder
    shape = tuple(w.places(length) for w, length in zip(windows, values[0].shape, strict=True))
    first = [builder.scalar(n, value.dtype) for n, value in zip(starts, values, strict=True)]
    attributes = {
        "window_dimensions": array(w.size for w in windows),
        "window_strides": array(w.stride for w in windows),
        "window_dilations": array(w.dilation for w in windows),
        "padding": pairs([(w.before, w.after) for w in windows]),
    }
    types = [(value.dtype, shape) for value in values]
    region = combiner(values, combine)
    return builder.many("reduce_window", [*values, *first], types, attributes, [region])


def running(x: Value, start: Number, axis: int, combine: e.Combine) -> Value:
    """Each element combined with all before it."""
    return slide([x], [start], prefixes(x, axis), lambda a, b: [combine(a, b)])[0]


def prefixes(x: Value, axis: int) -> list[Window]:
    sizes = replaced([1] * x.rank, axis, x.shape[axis])
    return [Window(size, before=size - 1) for size in sizes]


def best_with_position(
    largest: bool, last_nan: bool = False, last_equal: bool = False
) -> Callable[..., list[Value]]:
    """NaN beats every number. Operators differ in which of several NaNs or equals they take."""

    def combine(a: Value, a_at: Value, b: Value, b_at: Value) -> list[Value]:
        is_first = e.less(a_at, b_at)
        wins_tie = e.both(e.equal(a, b), e.invert(is_first) if last_equal else is_first)
        wins = e.either(e.less(b, a) if largest else e.less(a, b), wins_tie)
        if a.dtype.is_floating_point:
            among_nans = e.invert(is_first) if last_nan else is_first
            wins = e.either(wins, e.both(e.is_nan(a), e.either(e.equal(b, b), among_nans)))
        return [e.select(wins, a, b), e.select(wins, a_at, b_at)]

    return combine
