"""Decides ahead where Python asks a tensor for its truth, its number or its items."""

from __future__ import annotations

import collections
import functools
from typing import Any

import torch
import torch.nn.functional as F

from transpile.runtime._ahead import (
    bad_inputs,
    decisions,
    drawing,
    eligibility,
    sized_operators,
    whole_calls,
)
from transpile.runtime._graph import data_assignments, traced_numbers
from transpile.runtime._private import breaks, hooks, host_variables, nodes, read_hooks, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue import slicing
from transpile.runtime._prologue.program import Step
from transpile.runtime._prologue.slicing import Slicer
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Number, carried_in

_MOST_TESTS = 2
"""Of the numbers from one lifted read. Each is worked out by itself, and the read only once."""
_CALLS = bool, float, int, range, F.one_hot, torch.full


def begin(trace: Trace) -> None:
    """From here to the end of the trace, a read that the inputs determine is no graph break."""
    if trace.is_first("deciding ahead"):
        bad_inputs.watch(trace)
        data_assignments.begin(trace)
        hooks.replace_calls(trace, _call)
        read_hooks.replace_truths(trace, _truth)
        read_hooks.replace_methods(trace, _read)
        read_hooks.replace_items(trace, _as_int)
        read_hooks.replace_bounds(trace, _as_int)
        sized_operators.begin(trace)
        whole_calls.begin(trace, begin)


def note_site(trace: Trace) -> None:
    eligibility.note_site(trace)
    begin(trace)


def is_tested(value: Value) -> bool:
    """Whether to ask for its truth is to read from the graph."""
    is_number = isinstance(carried_in(value), Number)
    return is_number or values.is_tensor(value) or values.is_array(value)


def truth_step(value: Value, slicer: Slicer) -> Step:
    if isinstance(number := carried_in(value), Number):
        return slicer.call(bool, [traced_numbers.truth(number).node], {}, 1)
    return _method(value, "__bool__", slicer)


def _method(tensor: Value, name: Any, slicer: Slicer) -> Step:
    if not (values.is_plain_tensor(tensor) or values.is_array(tensor)):
        raise Refusal("it is read from a tensor subclass")
    node = values.node_of(tensor)
    count = nodes.likely_size(nodes.example(node).numel())
    return slicer.call(name, [node], {}, count)


def _truth(trace: Trace, value: Value) -> Value | None:
    if not is_tested(value):
        return None
    sites = [site for site in getattr(carried_in(value), "sites", ()) if site.has_prologue]
    tested = trace.shared("tested", collections.Counter[breaks.Site])
    tested.update(sites)
    if again := [site for site in sites if tested[site] > _MOST_TESTS]:
        breaks.take_back(trace, again, Refusal("Python code tests many numbers from it"))
    return decisions.decide(trace, functools.partial(truth_step, value), is_truth=True)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    """For the calls that Dynamo gives up on, or reads a float for, without asking for an int."""
    array, method = host_variables.array_method(function)
    if method in ("item", "tolist") and not (args or kwargs):
        return _read(trace, array, method)
    if not args or not (callee := values.builtin_among(function, _CALLS)):
        return None
    args = [one.realize() for one in args]
    if callee is torch.full:
        return _full(trace, function, args, kwargs)
    if kwargs:
        return None
    if callee is range:
        bounds = [(_has_elements(one) and _as_int(trace, one)) or one for one in args]
        is_decided = any(map(_has_elements, args)) and not any(map(_has_elements, bounds))
        return trace.call(function, *bounds) if is_decided else None
    if args[1:] or not (values.is_array if callee is float else _has_elements)(args[0]):
        return None
    if callee is F.one_hot:
        count = decisions.decide(trace, functools.partial(_method, args[0], _count_classes))
        return count and trace.call(function, args[0], count)
    is_read = values.example(args[0]).is_floating_point() or values.is_array(args[0])
    return _read(trace, args[0], f"__{callee.__name__}__") if is_read else None


def _has_elements(value: Value) -> bool:
    return values.is_tensor(value) or values.is_array(value)


def _full(trace: Trace, full: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
    """Dynamo gives floats whatever a tensor that is the fill value holds."""
    fill = [*args, kwargs.get("fill_value") or args[0]][1].realize()
    if "dtype" in kwargs or not values.is_tensor(fill) or nodes.is_inexact(values.example(fill)):
        return None
    dtype = torch.int64 if nodes.is_integer(values.example(fill)) else torch.bool
    return trace.call(full, *args, **kwargs, dtype=values.constant(dtype))


def _count_classes(labels: torch.Tensor) -> int:
    return int(labels.max()) + 1


def _as_int(trace: Trace, item: Value) -> Value | None:
    example = values.example(item)
    is_int = nodes.is_integer(example) and nodes.likely_size(example.numel()) == 1
    return _read(trace, item, "item") if is_int else None


def _read(trace: Trace, tensor: Value, method: str) -> Value | None:
    if nodes.holds_python_number(values.node_of(tensor)):
        return None
    is_item = method == "item" and values.example(tensor).is_floating_point()
    if (is_item or method == "__float__") and values.is_array(tensor) and _is_drawn(trace, tensor):
        build = functools.partial(_method, tensor, _as_float64)
        return decisions.decide(trace, build, finish=drawing.number_of)
    return decisions.decide(trace, functools.partial(_method, tensor, method))


def _is_drawn(trace: Trace, array: Value) -> bool:
    try:
        return drawing.is_drawn(slicing.of(trace).step_of(values.node_of(array)))
    except Refusal:
        return False


def _as_float64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(()).double()
