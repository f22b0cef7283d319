"""Mends what Dynamo gets wrong about a number from a tensor, where export captures every one."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from transpile.runtime._private import hooks, symbols, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value


def begin(trace: Trace) -> None:
    symbols.watch_formatting(trace)
    hooks.rewrite_operands(trace, "IS_OP", _identified)
    hooks.replace_calls(trace, _extreme)


def _unknowns_in(value: Value) -> list[Any]:
    return list(free_unbacked_symbols(values.example(value))) if values.is_symbol(value) else []


def _are_numbers(given: list[Value]) -> bool:
    return all(values.type_of(value.realize()) in (bool, float, int) for value in given)


def _identified(pair: list[Value]) -> list[Value]:
    """Dynamo takes `flag is True` to be false, whatever the flag holds."""
    if any(map(_unknowns_in, pair)) and _are_numbers(pair):
        hooks.break_graph("a number from a tensor is compared with `is`")
    return pair


def _extreme(trace: Trace, function: Value, args: list[Value], kwargs: object) -> Value | None:
    """Python keeps the first operand unless another beats it, which NaN never does."""
    if kwargs or not (callee := values.builtin_among(function, (max, min))):
        return None
    is_listed = len(args) == 1 and values.type_of(args[0]) in (list, tuple)
    given = trace.items(args[0]) if is_listed else args
    may_be_nan = not all(symbol.is_integer for one in given for symbol in _unknowns_in(one))
    if not (may_be_nan and len(given) > 1 and _are_numbers(given)):
        return None
    return trace.call(_largest if callee is max else _smallest, *given)


def _largest(*numbers: float) -> Any:
    return _unbeaten(operator.gt, numbers)


def _smallest(*numbers: float) -> Any:
    return _unbeaten(operator.lt, numbers)


def _unbeaten(beats: Any, numbers: tuple[float, ...]) -> Any:
    best, *others = [torch.scalar_tensor(n, dtype=torch.float64, device="cpu") for n in numbers]
    for other in others:
        best = torch.where(beats(other, best), other, best)
    return best.item()
