"""Assertions, which become outputs of the program."""

from __future__ import annotations

import torch

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo.call import Call, emits
from transpile.graph.stablehlo.elements import Operand


@emits("_assert_async _assert_async.msg _assert_scalar")
def assertion(call: Call, holds: Operand, message: str = "an assertion failed") -> None:
    call.check(call.cast(holds, torch.bool), RuntimeError, message)


@emits("sym_constrain_range")
def in_range(call: Call, number: Operand, low: int | None, high: int | None) -> None:
    number = call.cast(number, torch.int64)
    if low is not None:
        call.check(e.at_most(low, number), RuntimeError, f"a number must be at least {low}")
    if high is not None:
        call.check(e.at_most(number, high), RuntimeError, f"a number must be at most {high}")


@emits("sym_constrain_range_for_size")
def is_size(call: Call, number: Operand, low: int | None, high: int | None) -> None:
    in_range(call, number, low or 0, high)


@emits("_assert_tensor_metadata")
def metadata(call: Call) -> None:
    """It held when the program was traced, and shapes and dtypes cannot change."""
