"""A new, empty tensor that `resize_` or `out=` then gives its size, as old code writes it."""

from __future__ import annotations

import functools

import torch

from transpile.runtime._private import hooks, leaves, nodes, unsupported_calls, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._unsupported import substitution

_FACTORIES = (
    *(torch.arange, torch.eye, torch.linspace, torch.ones, torch.zeros),
    *(torch.rand, torch.randn, torch.randperm),
)


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    tensor, method = unsupported_calls.tensor_method(function)
    if method in ("resize_", "resize_as_") and args and not kwargs and _is_blank(tensor):
        return substitution.attempt(trace, functools.partial(_resize, tensor, method, args))
    is_filled = kwargs.keys() == {"out"} and values.builtin_among(function, _FACTORIES)
    if is_filled and _is_blank(out := kwargs["out"].realize()):
        return substitution.attempt(trace, functools.partial(_fill, out, function, args))
    return None


def _is_blank(tensor: Value) -> bool:
    """Whether the graph has just made it, with no elements and no other name for its memory."""
    if not values.is_made_tensor(tensor) or not nodes.is_call(node := values.node_of(tensor)):
        return False
    fake = nodes.example(node)
    is_empty = type(fake.numel()) is int and not fake.numel() and nodes.is_plain_example(fake)
    is_new = nodes.name_of(node) == "new" or node.target in leaves.TENSOR_TYPES
    is_new = is_new and all(nodes.example(one).numel() for one in node.all_input_nodes)
    return bool(is_empty and is_new and not (node.users or fake.requires_grad))


def _resize(tensor: Value, method: str, args: list[Value], trace: Trace) -> Value:
    sizes = [trace.attribute(args[0], "shape")] if method == "resize_as_" else args
    return _replace(trace, tensor, trace.call(trace.attribute(tensor, "new_empty"), *sizes))


def _fill(out: Value, factory: Value, args: list[Value], trace: Trace) -> Value:
    options = {name: trace.attribute(out, name) for name in ("dtype", "device")}
    return _replace(trace, out, trace.call(factory, *args, **options))


def _replace(trace: Trace, old: Value, new: Value) -> Value:
    if not substitution.is_in_main_graph(trace):
        raise Refusal("a tensor is resized in an arm, an export, `vmap` or the like")
    return leaves.rebind(old, new)
