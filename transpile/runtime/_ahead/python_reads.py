"""Decides ahead where Python asks a tensor for its truth, its number or its items."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from transpile.runtime._ahead import (
    bad_inputs,
    decisions,
    eligibility,
    sized_operators,
    whole_calls,
)
from transpile.runtime._graph import traced_numbers
from transpile.runtime._private import breaks, hooks, nodes, read_hooks, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue import slicing
from transpile.runtime._prologue.program import Step
from transpile.runtime._prologue.slicing import Slicer
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Number, carried_by, carried_in

Handler = Callable[[Trace], Value | None]
_MOST_TESTS = 2
"""Of the numbers from one lifted read. Each is worked out by itself, and the read only once."""
_CALLS = bool, int, range, F.one_hot, torch.full


def begin(trace: Trace) -> None:
    """From here to the end of the trace, a read that the inputs determine is no graph break."""
    if trace.is_first("deciding ahead"):
        bad_inputs.watch(trace)
        hooks.replace_calls(trace, _call)
        read_hooks.replace_truths(trace, _truth)
        read_hooks.replace_methods(trace, _read)
        read_hooks.replace_items(trace, _as_int)
        sized_operators.begin(trace)
        whole_calls.begin(trace)


def note_site(trace: Trace) -> None:
    eligibility.note_site(trace)
    begin(trace)


def instead_of_break(handler: Handler, parameter: str) -> Handler:
    """For a site that tests `parameter`. Once it is refused, Python makes that test itself."""

    def run(trace: Trace) -> Value | None:
        condition = trace.argument(parameter)
        if not _is_tested(condition) or surroundings.is_exporting(trace):
            return handler(trace)
        trace.has_prologue = bool(
            eligibility.step_for(trace, functools.partial(_truth_of, condition))
        )
        if not trace.has_prologue:
            return handler(trace)
        if breaks.is_refused(trace):
            return None
        if trace.entry == "guard":
            is_assert = values.as_immutable(trace.argument("is_assert"))
            bad_inputs.note_guard(trace, functools.partial(_truth_of, condition), is_assert)
        with breaks.refusing(trace, [breaks.site_of(trace)]):
            return handler(trace)

    return run


def instead_of_lift(handler: Handler) -> Handler:
    """Declines a lifted read that is better decided ahead, which spares the trace a new start.

    That holds where another visit was refused, and for an int once there is a prologue anyway.
    """

    def run(trace: Trace) -> Value | None:
        function = trace.argument("function")
        tensors = list(filter(values.is_tensor, [function, *trace.items(trace.argument("args"))]))
        if not tensors:
            return handler(trace)
        node = values.node_of(tensors[-1])
        is_decidable = bool(eligibility.step_for(trace, lambda slicer: slicer.step_of(node)))
        is_int = values.as_object(function) is int
        trace.has_prologue = is_decidable and (is_int or not nodes.is_inexact(nodes.example(node)))
        method = values.as_immutable(trace.argument("method"))
        is_number = method in ("item", "tolist") or is_int
        is_cheap = (
            is_number
            and nodes.is_integer(nodes.example(node))
            and bool(slicing.of(trace).program.live)
        )
        return (
            None
            if trace.has_prologue and (is_cheap or breaks.is_refused(trace))
            else handler(trace)
        )

    return run


def give_way(trace: Trace) -> None:
    """For a graph break that a lifted read has caused. Retraces if that can be decided ahead."""
    carried = filter(None, map(carried_by, trace.output.graph.nodes))
    if sites := {site for one in carried for site in one.sites if site.has_prologue}:
        breaks.take_back(trace, sites, Refusal("Python code needs the value that it reads"))


def _is_tested(value: Value) -> bool:
    return (
        values.is_tensor(value) or values.is_array(value) or isinstance(carried_in(value), Number)
    )


def _truth_of(value: Value, slicer: Slicer) -> Step:
    if isinstance(number := carried_in(value), Number):
        return slicer.call(bool, [traced_numbers.truth(number).node], {}, 1)
    return _method(value, "__bool__", slicer)


def _method(tensor: Value, name: Any, slicer: Slicer) -> Step:
    if not (values.is_plain_tensor(tensor) or (values.is_array(tensor) and name == "__bool__")):
        raise Refusal("it is read from a tensor subclass")
    node = values.node_of(tensor)
    count = nodes.likely_size(nodes.example(node).numel())
    return slicer.call(name, [node], {}, count)


def _truth(trace: Trace, value: Value) -> Value | None:
    if not _is_tested(value):
        return None
    sites = [site for site in getattr(carried_in(value), "sites", ()) if site.has_prologue]
    tested = trace.shared("tested", collections.Counter[breaks.Site])
    tested.update(sites)
    if again := [site for site in sites if tested[site] > _MOST_TESTS]:
        breaks.take_back(
            trace, again, Refusal("Python code tests many of the numbers that it reads")
        )
    return decisions.decide(trace, functools.partial(_truth_of, value), is_truth=True)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    """For the calls that Dynamo gives up on, or reads a float for, without asking for an int."""
    if not args or not (callee := values.builtin_among(function, _CALLS)):
        return None
    args = [one.realize() for one in args]
    if callee is torch.full:
        return _full(trace, function, args, kwargs)
    if kwargs:
        return None
    if callee is range:
        bounds = [(values.is_tensor(one) and _as_int(trace, one)) or one for one in args]
        is_decided = any(map(values.is_tensor, args)) and not any(map(values.is_tensor, bounds))
        return trace.call(function, *bounds) if is_decided else None
    if args[1:] or not values.is_tensor(args[0]):
        return None
    if callee is F.one_hot:
        count = decisions.decide(trace, functools.partial(_method, args[0], _count_classes))
        return count and trace.call(function, args[0], count)
    is_float = values.example(args[0]).is_floating_point()
    return _read(trace, args[0], f"__{callee.__name__}__") if is_float else None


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
    return decisions.decide(trace, functools.partial(_method, tensor, method))
