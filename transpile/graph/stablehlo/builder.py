"""Writes operations in MLIR's generic form, which every version of its parser reads."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from transpile.graph.stablehlo.syntax import Number, Shape, dense, tensor_type

Type: TypeAlias = tuple[torch.dtype, Shape]


@dataclass(frozen=True, eq=False)
class Value:
    builder: Builder
    name: str
    dtype: torch.dtype
    shape: Shape
    is_number: bool = False
    """It stands for a Python number, and so has a number's rank in type promotion."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> str:
        return tensor_type(self.dtype, self.shape)


@dataclass
class Block:
    arguments: list[Value] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    known: dict[str, list[Value]] = field(default_factory=dict)

    def body(self, terminator: str) -> list[str]:
        last = f'"{terminator}"({_names(self.results)}) : ({_types(self.results)}) -> ()'
        return [f"  {line}" for line in (*self.lines, last)]

    def parameters(self) -> str:
        return ", ".join(f"{value.name}: {value.type}" for value in self.arguments)


class Builder:
    def __init__(self) -> None:
        self.main = Block()
        self._current = self.main
        self._numbers = itertools.count()

    def fresh(self, dtype: torch.dtype, shape: Shape) -> Value:
        """A value that no operation defines: a block's argument."""
        return Value(self, f"%arg{next(self._numbers)}", dtype, shape)

    @contextlib.contextmanager
    def block(self, types: Sequence[Type] = ()) -> Iterator[Block]:
        outer, self._current = self._current, Block([self.fresh(*each) for each in types])
        try:
            yield self._current
        finally:
            self._current = outer

    def many(
        self,
        name: str,
        operands: Sequence[Value],
        types: Sequence[Type],
        attributes: Mapping[str, str] | None = None,
        regions: Sequence[Block] = (),
    ) -> list[Value]:
        """Adds an operation. A name with no dialect is StableHLO's."""
        text = f'"{name if "." in name else f"stablehlo.{name}"}"({_names(operands)})'
        if regions:
            text += f" ({', '.join(map(_region, regions))})"
        if attributes:
            text += f" {{{', '.join(f'{key} = {value}' for key, value in attributes.items())}}}"
        text += f" : ({_types(operands)}) -> ({', '.join(tensor_type(*each) for each in types)})"
        if text not in self._current.known:  # Every operation is pure, so one of a kind will do.
            results = [Value(self, f"%{next(self._numbers)}", *each) for each in types]
            self._current.lines += f"{_names(results)} = {text}".splitlines()
            self._current.known[text] = results
        return self._current.known[text]

    def one(
        self,
        name: str,
        operands: Sequence[Value],
        dtype: torch.dtype,
        shape: Shape,
        /,
        **attrs: str,
    ) -> Value:
        return self.many(name, operands, [(dtype, shape)], attrs)[0]

    def literal(self, tensor: torch.Tensor) -> Value:
        return self.one("constant", [], tensor.dtype, tuple(tensor.shape), value=dense(tensor))

    def table(self, numbers: int | Sequence[object]) -> Value:
        return self.literal(torch.tensor(numbers, dtype=torch.int64, device="cpu"))

    def scalar(self, number: Number | complex, dtype: torch.dtype) -> Value:
        """Rounds and wraps as torch does when it casts."""
        if isinstance(number, complex):
            return self.literal(torch.tensor(number, dtype=dtype, device="cpu"))
        is_wide = isinstance(number, float) or not -(2**63) <= number < 2**63
        exact = torch.tensor(number, dtype=torch.float64 if is_wide else torch.int64, device="cpu")
        return self.literal(exact.to(dtype))

    def text(self) -> str:
        main = self.main
        head = f"func.func public @main({main.parameters()}) -> ({_types(main.results)}) {{"
        lines = [head, *main.body("func.return"), "}"]
        return "\n".join(["module @program {", *(f"  {line}" for line in lines), "}", ""])


def _names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def _types(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)


def _region(block: Block) -> str:
    label = [f"^bb0({block.parameters()}):"] if block.arguments else []
    return "\n".join(["{", *label, *block.body("stablehlo.return"), "}"])
