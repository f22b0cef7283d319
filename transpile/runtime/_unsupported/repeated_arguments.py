"""One tensor in several arguments of an `autograd.Function`. Each further one becomes a view."""

from __future__ import annotations

import functools

import torch

from transpile.runtime._private import hooks, nodes, unsupported_calls, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._unsupported import substitution


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    if kwargs or not (unsupported_calls.is_apply(function) and torch.is_grad_enabled()):
        return None
    args = [argument.realize() for argument in args]
    tensors = {at: values.example(one) for at, one in enumerate(args) if values.is_tensor(one)}
    first = {id(tensor): at for at, tensor in reversed(tensors.items())}
    repeated = [at for at in tensors if at not in first.values()]
    if not (repeated and any(tensor.requires_grad for tensor in tensors.values())):
        return None
    return substitution.attempt(trace, functools.partial(_apply, function, args, repeated))


def _apply(function: Value, args: list[Value], repeated: list[int], trace: Trace) -> Value:
    views = {at: trace.emit("view_as", args[at], args[at]) for at in repeated}
    fakes = list(map(values.example, views.values()))
    versions, compared = nodes.versions(fakes), list[Value]()

    def note(pair: list[Value]) -> list[Value]:
        is_own = not unsupported_calls.is_in_torchs_own_code(trace)
        compared.extend(pair if is_own and all(map(values.is_made_tensor, pair)) else ())
        return pair

    hooks.rewrite_operands(trace, "IS_OP", note)
    result = trace.call(function, *(views.get(at, one) for at, one in enumerate(args)))
    if compared or nodes.versions(fakes) != versions:
        raise Refusal("an `autograd.Function` writes to a repeated argument, or tests it with `is`")
    return result
