"""Static, symbolic and data-dependent sizes."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch

from transpile.graph._private.fakes import bounds_of, expression_of

InputShapes: TypeAlias = Mapping[str, Sequence[int] | int]


@dataclass(frozen=True)
class Extent:
    kind: Literal["exact", "upper_bound", "unknown"]
    size: int | None = None
    """The size itself or its upper bound. None for an expression, and where it is unknown."""
    expression: str | None = None
    """An exact size in terms of input sizes, such as `2*x.shape[0]`."""
    _formula: Any = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        if self.kind == "exact":
            return self.expression or str(self.size)
        return "?" if self.size is None else f"<={self.size}"


@dataclass(frozen=True)
class _Size:
    """One size of an input, which torch keeps to the form `factor * symbol + offset`."""

    label: str
    symbol: Any
    factor: int
    offset: int
    bounds: tuple[int | None, int | None]


class InputSizes:
    """Relates torch's symbols to the sizes of a program's arguments."""

    def __init__(self, examples: Mapping[str, object]) -> None:
        self._sizes: dict[str, list[_Size]] = {}
        self._numbers = {name for name, item in examples.items() if isinstance(item, torch.SymInt)}
        for name, example in examples.items():
            if isinstance(example, torch.SymInt):
                self._sizes[name] = [_size(name, example)]
            elif isinstance(example, torch.Tensor):
                shape = enumerate(example.shape)
                self._sizes[name] = [_size(f"{name}.shape[{axis}]", size) for axis, size in shape]
        self._spellings: dict[Any, Any] = {}
        varying = [s for sizes in self._sizes.values() for s in sizes if s.symbol is not None]
        for size in sorted(varying, key=lambda size: (size.factor, size.offset) != (1, 0)):
            shifted = f"({size.label} - {size.offset})" if size.offset else size.label
            solved = f"({shifted}//{size.factor})" if size.factor != 1 else shifted
            named = type(size.symbol)
            whole = size.factor * size.symbol + size.offset
            self._spellings.setdefault(whole, named(size.label, integer=True))
            self._spellings.setdefault(size.symbol, named(solved, integer=True))

    def extent(self, size: int | torch.SymInt) -> Extent:
        if not isinstance(size, torch.SymInt):
            return Extent("exact", size)
        formula = expression_of(size)
        if formula is None:
            return Extent("unknown")
        if not formula.free_symbols:
            return Extent("exact", int(formula))
        if all(symbol in self._spellings for symbol in formula.free_symbols):
            return Extent("exact", None, str(formula.xreplace(self._spellings)), formula)
        upper = bounds_of(size)[1]
        is_bounded = upper is not None and upper < sys.maxsize - 1  # which torch gives for "none"
        return Extent("upper_bound", upper) if is_bounded else Extent("unknown")

    def bind(self, shapes: InputShapes) -> dict[Any, int]:
        """Each symbol's value. Raises ValueError for shapes that the program does not take."""
        values: dict[Any, int] = {}
        for name, shape in shapes.items():
            if name not in self._sizes:
                raise ValueError(f"no input is named {name!r}: there are {', '.join(self._sizes)}")
            given: Any = [shape] if name in self._numbers else shape
            if not isinstance(given, Sequence) or len(given) != len(self._sizes[name]):
                raise ValueError(f"{name} has {len(self._sizes[name])} axes, not shape {shape!r}")
            for size, number in zip(self._sizes[name], map(operator.index, given), strict=True):
                if not _fits(size, number, values):
                    raise ValueError(f"the program does not take {size.label} == {number} here")
        return values

    @staticmethod
    def evaluate(extent: Extent, values: Mapping[Any, int]) -> int | None:
        if extent.expression is None:
            return extent.size
        result = extent._formula.subs(values)
        return int(result) if result.is_Integer else None


def _size(label: str, size: int | torch.SymInt) -> _Size:
    if not isinstance(size, torch.SymInt):
        return _Size(label, None, 0, 0, (size, size))
    formula = expression_of(size)
    if formula is None:
        return _Size(label, None, 0, 0, (0, None))
    offset, rest = formula.as_coeff_Add()
    factor, symbol = rest.as_coeff_Mul()
    lower, upper = bounds_of(size)
    # torch traces as if a size were at least 2, but its programs take 0 and 1.
    bounds = (0 if lower is not None and 0 < lower <= 2 else lower, upper)
    if not (symbol.is_Symbol and factor.is_Integer and offset.is_Integer):
        return _Size(label, None, 0, 0, bounds)
    return _Size(label, symbol, int(factor), int(offset), bounds)


def _fits(size: _Size, number: int, values: dict[Any, int]) -> bool:
    lower, upper = size.bounds
    if (lower is not None and number < lower) or (upper is not None and number > upper):
        return False
    if size.symbol is None:
        return True
    value, left = divmod(number - size.offset, size.factor)
    return not left and values.setdefault(size.symbol, value) == value
