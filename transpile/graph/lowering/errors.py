"""What lowering raises."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


class LoweringError(RuntimeError):
    """The base of every error of `lower` and `to_stablehlo` that is about the program."""


class _ShapeError(LoweringError):
    def __init__(self, operator: str, output: int, axis: int | None, reason: str) -> None:
        super().__init__(operator, output, axis, reason)
        self.operator, self.output, self.axis = operator, output, axis

    def __str__(self) -> str:
        axis = "" if self.axis is None else f", axis {self.axis}"
        return f"{self.operator}, output {self.output}{axis}: {self.args[3]}"


class MissingOutputError(_ShapeError):
    """The instruction has no such output, or that output has no shape."""


class NonStaticExtentError(_ShapeError):
    """The extent depends on data: it has an upper bound at best."""


class UnevaluableExtentError(_ShapeError):
    """The extent is an expression of input sizes that were not given."""


@dataclass(frozen=True)
class Obstacle:
    operator: str
    reason: str
    location: str | None

    def __str__(self) -> str:
        place = f"{self.location}: " if self.location else ""
        return f"{place}{self.operator}: {self.reason}"


class UnsupportedProgramError(LoweringError):
    """`obstacles` holds all that keeps a program from being emitted, in the program's order."""

    def __init__(self, obstacles: Iterable[Obstacle]) -> None:
        self.obstacles = tuple(obstacles)
        counts = Counter(self.obstacles)
        lines = [f"  {each}" + (f" ({n} times)" if n > 1 else "") for each, n in counts.items()]
        super().__init__("\n".join(["the program cannot be emitted as StableHLO:", *lines]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.obstacles,)
