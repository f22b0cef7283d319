"""Modules that the trace itself makes, as a loss function may. Dynamo has no source for them."""

from __future__ import annotations

import functools

import torch

from transpile.runtime._private import hooks, sourceless, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._unsupported import substitution

_REGISTER = torch.nn.Module.register_buffer


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    if cells := sourceless.grad_mode_cells(trace, function):
        substitution.attempt(trace, functools.partial(sourceless.track, cells))
    elif _asks_for_registration(trace, function, args):
        return substitution.attempt(trace, _registration)
    return None


def _asks_for_registration(trace: Trace, function: Value, args: list[Value]) -> bool:
    """As an `nn.Buffer` is assigned, Dynamo finds no `__func__`, and then fails in `inspect`."""
    return (
        trace.tx.f_code is torch.nn.Module.__setattr__.__code__
        and bool(values.builtin_among(function, (getattr,)))
        and values.as_immutable(args[1].realize()) == "__func__"
        and values.python_function(args[0]) is _REGISTER
        and not args[0].source
    )


def _registration(site: Trace) -> Value:
    hooks.allow_buffer_assignment(site)
    return sourceless.function_of(_REGISTER)
