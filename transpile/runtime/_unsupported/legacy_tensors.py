"""`Variable`, and the constructors such as `torch.FloatTensor` that Dynamo gets wrong.

A frame that torch left in eager mode had them right, so it must not lose that with its breaks.
"""

from __future__ import annotations

import functools

import torch
from torch.autograd import Variable

from transpile.runtime._private import hooks, leaves, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._unsupported import gradient_flags, substitution

_PARAMETERS = "data", "requires_grad", "volatile"


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    callee = values.builtin_among(function, (Variable, isinstance, *leaves.TENSOR_TYPES))
    if callee is Variable:
        return substitution.attempt(trace, functools.partial(_variable, args, kwargs))
    if callee is isinstance and len(args) == 2:
        is_tuple = values.type_of(kinds := args[1].realize()) is tuple
        named = trace.items(kinds) if is_tuple else [kinds]
        is_asked = any(values.builtin_among(kind, (Variable,)) for kind in named)
        return values.constant(True) if is_asked and values.is_tensor(args[0].realize()) else None
    if callee and len(args) == 1 and not kwargs:
        return _constructed(trace, function, callee, args[0].realize())
    return None


def _variable(args: list[Value], kwargs: dict[str, Value], trace: Trace) -> Value:
    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    data = given.pop("data", values.constant(None)).realize()
    options = {name: values.as_immutable(value.realize()) for name, value in given.items()}
    is_known = len(given) + 1 == len(args) + len(kwargs) and set(options) <= set(_PARAMETERS)
    if not (is_known and all(isinstance(option, bool) for option in options.values())):
        raise Refusal("`Variable` is given unusual arguments")
    if options.get("volatile") or not values.is_plain_tensor(data):
        raise Refusal("`Variable` is volatile, or is given no plain tensor")
    detached = trace.emit("detach", data)
    return gradient_flags.change(trace, detached, options.get("requires_grad", False))


def _constructed(trace: Trace, function: Value, kind: type, data: Value) -> Value | None:
    if values.type_of(data) is torch.Size and (sizes := trace.items(data)):
        return trace.call(function, *sizes)  # Dynamo would take static sizes for the contents
    return None
