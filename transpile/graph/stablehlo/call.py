"""The table of emission rules, and the call that a rule is given.

A rule takes a `Call`, then the operator's arguments in their order, and returns a value for each
output. Its result is cast to the output's dtype. It may leave out arguments at the end that do not
bear on values. It is not asked for outputs that have no elements.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from transpile.graph.lowering.program import SlotType
from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo.builder import Builder, Type, Value
from transpile.graph.stablehlo.syntax import Shape

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Obstructed(Exception):
    """A rule cannot emit this call. The text says why."""


@dataclass(frozen=True)
class Check:
    holds: Value
    error: type[Exception]
    message: str


@dataclass(frozen=True)
class Call:
    builder: Builder
    types: Sequence[Type]
    """Of each output."""
    used: Sequence[bool]
    """A rule may give None for an output that is not."""
    input_types: Sequence[SlotType]
    location: str | None
    checks: list[Check]

    @property
    def dtype(self) -> torch.dtype:
        return self.types[0][0]

    @property
    def shape(self) -> Shape:
        return self.types[0][1]

    def cast(self, x: e.Operand, dtype: torch.dtype | None = None) -> Value:
        return e.as_value(self.builder, x, dtype or self.dtype)

    def stored(self, x: e.Operand) -> Value:
        """`x` as an element. torch refuses a number that an integer dtype cannot hold."""
        is_integer = e.is_whole(self.dtype) and self.dtype != torch.bool
        if isinstance(x, Value) and x.is_number and is_integer and x.dtype != self.dtype:
            limits, real = torch.iinfo(self.dtype), self.cast(x, torch.float64)
            wraps = not self.dtype.is_signed and e.is_whole(x.dtype)  # -1 is allowed, as 255
            low = -limits.max if wraps else limits.min
            fits = e.both(e.at_most(float(low), real), e.at_most(real, float(limits.max)))
            message = f"value cannot be converted to {self.dtype} without overflow"
            self.check(fits, RuntimeError, message)
        return self.cast(x)

    def widened(self, x: e.Operand) -> Value:
        """`x` promoted to the result's dtype, then in the dtype to calculate in."""
        is_tensor = isinstance(x, Value) and not x.is_number
        return self.cast(self.cast(x) if is_tensor else x, e.working(self.dtype))

    def check(self, holds: Value, error: type[Exception], message: str) -> None:
        """Adds an output to the program, which the runner raises on unless all of `holds` does."""
        everywhere = e.reduce(holds, True, range(holds.rank), e.both)
        placed = f"{message} ({self.location})" if self.location else message
        self.checks.append(Check(everywhere, error, placed))


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    takes_numbers: tuple[bool, ...]
    """For each argument, whether it may be a number that is known only at run time."""


RULES: dict[str, Rule] = {}


def emits(names: str, namespace: str = "aten", **fixed: object) -> Callable[[_Function], _Function]:
    """Enters a rule under each of the overloads in `names`. "abs" is short for "abs.default".

    The parameters in `fixed`, and any after them, are not filled from the operator's arguments.
    """

    def enter(function: _Function) -> _Function:
        bound = functools.partial(function, **fixed)
        _, *parameters = inspect.signature(bound).parameters.values()
        filled = (each for each in parameters if each.kind is not each.KEYWORD_ONLY)
        rule = Rule(bound, tuple("Operand" in str(each.annotation) for each in filled))
        for name in names.split():
            is_whole = "." in name or namespace == "number"
            RULES[f"{namespace}.{name}{'' if is_whole else '.default'}"] = rule
        return function

    return enter
