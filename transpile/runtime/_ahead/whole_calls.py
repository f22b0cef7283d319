"""Runs a whole call in the prologue, where its Python code loops over what it reads.

Traced, such a function needs a graph for each pattern of its input. Its results do not.
"""

from __future__ import annotations

import functools
import types
from typing import Any

import torch
from torch.fx.node import map_aggregate

from transpile.runtime._ahead import decisions, self_contained, variants
from transpile.runtime._ahead.self_contained import Unfit
from transpile.runtime._private import guard_inputs, hooks, nodes, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue import slicing
from transpile.runtime._prologue.program import SHARED_ELEMENTS, Step
from transpile.runtime._prologue.slicing import Slicer
from transpile.runtime._refusal import Refusal


def begin(trace: Trace) -> None:
    if variants.history_of(trace).whole_calls:
        hooks.replace_calls(trace, _replace)


def _replace(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    code = values.code_of(function)
    if not code or variants.place_of(code) not in variants.history_of(trace).whole_calls:
        return None
    if not self_contained.holds_for(real := values.python_function(function)):
        return None
    receiver = values.bound_method(function)
    args = [receiver[0], *args] if receiver else args
    build = functools.partial(_step, trace, real, args, kwargs)
    found = decisions.decide(trace, build, functools.partial(_devices, trace))
    return found and _copied(trace, found)


def _copied(trace: Trace, value: Value) -> Value:
    """Equal calls have one result in the prologue, and the caller may write to its own."""
    if (kind := values.type_of(value)) in (list, tuple):
        items = [_copied(trace, item) for item in trace.items(value)]
        return trace.call(kind, values.tuple_of(items))
    return trace.emit("clone", value) if values.is_tensor(value) else value


def _step(
    trace: Trace, function: Any, args: list[Value], kwargs: dict[str, Value], slicer: Slicer
) -> Step:
    if surroundings.changed_objects(trace):
        raise Refusal("the function may read what the trace has stored")
    if surroundings.changes_operators(trace):
        raise Refusal("the function is called under autocast, or a default device")
    given = [_argument(trace, slicer, one) for one in args]
    named = {name: _argument(trace, slicer, one) for name, one in kwargs.items()}
    step = slicer.call(_call, [function, *given], named, SHARED_ELEMENTS)
    step.sources |= {function.__qualname__}  # It may read globals, so it is never a constant.
    trace.shared("whole calls", dict[Step, Any])[step] = function, given, named
    return step


def _argument(trace: Trace, slicer: Slicer, value: Value) -> Any:
    value = value.realize()
    if values.is_tensor(value):
        example = values.example(value)
        if not values.is_plain_tensor(value) or nodes.is_inexact(example):
            raise Refusal("the function is given a tensor of floats")
        if nodes.likely_size(example.numel()) > slicing.MOST_ELEMENTS:
            raise Refusal("the function is given a large tensor")
    if values.is_tensor(value) or values.is_symbol(value):
        return values.node_of(value)
    if (constant := values.as_immutable(value)) is not values.ABSENT:
        return constant
    if values.type_of(value) in (list, tuple) and not value.source:
        items = [_argument(trace, slicer, item) for item in trace.items(value)]
        return items if values.type_of(value) is list else tuple(items)
    if not (source := guard_inputs.name_of(value)):
        raise Refusal("the function is given an object that the trace has made")
    return slicer.program.load(source)


def _call(function: types.FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    copies: dict[int, torch.Tensor] = {}

    def shown(value: Any) -> Any:
        if torch.is_tensor(value):
            return copies.setdefault(id(value), value.clone())
        return self_contained.shown(value)

    with torch.inference_mode(False):  # for the version counters
        given = [_shown_within(one, shown) for one in args]
        result = function(*given, **{k: _shown_within(one, shown) for k, one in kwargs.items()})
    tensors = [*copies.values(), *_tensors_of(result, set())]
    storages = {tensor.untyped_storage().data_ptr() or id(tensor) for tensor in tensors}
    # The caller would have seen that write, or that alias.
    if any(nodes.versions(copies.values())) or len(storages) < len(tensors):
        raise Unfit
    return result


def _shown_within(value: Any, shown: Any) -> Any:
    if type(value) is tuple:
        return tuple(_shown_within(item, shown) for item in value)
    return shown(value)


def _tensors_of(result: Any, lists: set[int]) -> list[torch.Tensor]:
    if type(result) in (list, tuple) and id(result) not in lists:
        lists.update([id(result)] if type(result) is list else [])
        return [tensor for item in result for tensor in _tensors_of(item, lists)]
    if type(result) is torch.Tensor and not result.requires_grad:
        return [result]
    if isinstance(result, tuple) or not self_contained.is_immutable(result):
        raise Unfit
    return []


def _devices(trace: Trace, step: Step) -> Any:
    """Where each result belongs. Only a run on the devices of the arguments shows that."""
    function, args, kwargs = trace.shared("whole calls", dict[Step, Any])[step]
    slicer = slicing.of(trace)

    def real(value: Any) -> Any:
        if not isinstance(value, torch.fx.Node | Step):
            return value
        known = slicer.program.evaluate(value if isinstance(value, Step) else slicer.step_of(value))
        if torch.is_tensor(known) and isinstance(value, torch.fx.Node):
            return known.to(nodes.example(value).device)
        return known

    with nodes.with_real_tensors():
        args, kwargs = map_aggregate((tuple(args), kwargs), real)
        result = _call(function, *args, **kwargs)
    return map_aggregate(result, lambda leaf: getattr(leaf, "device", None))
