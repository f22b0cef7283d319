"""`Variable`, `nn.Parameter`, and what Dynamo gets wrong of constructors like `torch.FloatTensor`.

A frame that torch left in eager mode had them right, so it must not lose that with its breaks.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.autograd import Variable

from transpile.runtime._private import breaks, hooks, leaves, nodes, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._unsupported import gradient_flags, substitution

_FLAG = "requires_grad"
_PARAMETERS = "data", _FLAG, "volatile"


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    callee = values.builtin_among(
        function, (Variable, nn.Parameter, isinstance, *leaves.TENSOR_TYPES)
    )
    if callee is Variable:
        return substitution.attempt(trace, functools.partial(_variable, args, kwargs))
    if callee is nn.Parameter:
        return substitution.attempt(trace, functools.partial(_parameter, args, kwargs))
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
        raise Refusal("a leaf is made with unusual arguments")
    if options.get("volatile") or not values.is_plain_tensor(data):
        raise Refusal("a leaf is volatile, or is made of no plain tensor")
    detached = trace.emit("detach", data)
    return gradient_flags.change(trace, detached, options.get(_FLAG, False))


def _parameter(args: list[Value], kwargs: dict[str, Value], trace: Trace) -> Value:
    """One that `forward` makes and drops is a leaf like any other."""
    leaf = _variable(args, kwargs if args[1:] else {_FLAG: values.constant(True), **kwargs}, trace)
    leaves.mark_as_parameter(leaf)
    site, fake = breaks.site_of(trace), values.example(leaf)

    def check(module: torch.fx.GraphModule) -> None:
        if any(nodes.example(node) is fake for node in nodes.results_of(module.graph)):
            breaks.take_back(trace, [site], Refusal("a new parameter outlives the graph"))

    breaks.when_complete(trace, check, is_first=True)
    return leaf


def _constructed(trace: Trace, function: Value, kind: Any, data: Value) -> Value | None:
    if values.type_of(data) is torch.Size and (sizes := trace.items(data)):
        return trace.call(function, *sizes)  # Dynamo would take static sizes for the contents
    items = trace.items(data) if values.type_of(data) in (list, tuple) else []
    tensors = [values.example(item) for item in items if values.is_tensor(item)]
    if not tensors or any(tensor.dim() for tensor in tensors):
        return None
    blank = trace.call(function, values.constant(0))  # Dynamo would fail, or pass gradients on
    options = {name: trace.attribute(blank, name) for name in ("dtype", "device")}
    return trace.emit("detach", trace.call(torch.tensor, data, **options))
