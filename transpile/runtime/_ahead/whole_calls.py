"""Runs a whole call in the prologue: host code, and Python that loops over what it reads.

Traced, such a function needs a graph for each pattern of its input, if Dynamo can trace it at all.
Its results do not.
"""

from __future__ import annotations

import functools
import random
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from transpile.runtime._ahead import (
    decisions,
    drawing,
    eligibility,
    host_libraries,
    host_values,
    self_contained,
    variants,
)
from transpile.runtime._private import (
    breaks,
    early_start,
    guard_inputs,
    hooks,
    host_variables,
    nodes,
    surroundings,
    values,
)
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue import draws, slicing
from transpile.runtime._prologue.program import SHARED_ELEMENTS, Step
from transpile.runtime._prologue.slicing import Slicer
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Number, carried_in


def begin(trace: Trace, begin_all: Callable[[Trace], None]) -> None:
    """`begin_all` turns deciding ahead on, and this with it."""
    # Rewritten source may first call the runtime inside a function that is to be called whole.
    wanted = variants.history_of(trace).whole_calls
    if wanted and wanted & variants.callers(trace) and early_start.arrange(trace, begin_all):
        breaks.trace_afresh(trace, "a function that has begun is to be called ahead of the graph")
    hooks.replace_calls(trace, _replace)
    hooks.when_inlining_breaks(trace, functools.partial(_after_break, trace))


def _replace(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    if (real := library_function(trace, function)) is not None:
        return library_call(trace, function, real, args, kwargs)
    code = values.code_of(function)
    if not code or not (real := values.python_function(function)):
        return None
    _entered(trace)[code] = real
    is_wanted = variants.place_of(code) in variants.history_of(trace).whole_calls
    # NumPy code cannot be traced on a number that stays in the graph.
    has_number = any(map(carried_in, filter(values.is_made_symbol, [*args, *kwargs.values()])))
    if not ((is_wanted or has_number) and self_contained.holds_for(real)):
        return None
    if not (is_wanted or self_contained.names_library(code)):
        return None
    receiver = values.bound_method(function)
    return _Call(trace, real, real, [receiver[0], *args] if receiver else args, kwargs).decide()


def _entered(trace: Trace) -> dict[types.CodeType, Any]:
    return trace.shared("entered", dict[types.CodeType, Any])


def library_function(trace: Trace, function: Value) -> Any:
    """A draw, or a function of SciPy. Dynamo traces the rest of NumPy itself."""
    real = host_variables.callee(trace, function, draws.is_generator_type)
    is_inside = str(trace.tx.f_globals.get("__name__")).startswith("scipy.")
    is_scipys = not is_inside and host_libraries.is_scipys(real)
    return real if is_scipys or host_libraries.drawn_from(real) else None


def library_call(
    trace: Trace, function: Value, real: Any, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    if not breaks.may_repair(trace) or eligibility.is_ignored(trace):
        return None
    if surroundings.is_exporting(trace):
        return None
    _call_callers_whole(trace)
    is_from_clock = getattr(real, "__name__", "") == "seed" and not _is_seeded(args, kwargs)
    if not is_from_clock and (found := _Call(trace, function, real, args, kwargs).decide()):
        return found
    generator = host_libraries.drawn_from(real)
    may_break = guard_inputs.runs_once(trace) and not surroundings.break_is_fatal(trace)
    if generator and type(generator) is not random.Random and may_break:
        hooks.break_graph("Dynamo would draw from torch's generator in place of NumPy's")
    return None


def _is_seeded(args: list[Value], kwargs: dict[str, Value]) -> bool:
    return any(values.as_immutable(one.realize()) is not None for one in [*args, *kwargs.values()])


def _call_callers_whole(trace: Trace) -> None:
    """Not those that work on an accelerator, whose arguments would cost a sync."""
    on_host = {
        variants.place_of(code)
        for code, tensors in host_variables.tensor_arguments(trace)
        if all(tensor.is_cpu and not nodes.is_inexact(tensor) for tensor in tensors)
    }
    variants.call_whole(trace, variants.callers(trace) & on_host)


def _after_break(trace: Trace, code: types.CodeType) -> None:
    is_fit = self_contained.holds_for(_entered(trace).get(code))
    if is_fit and self_contained.names_library(code) and not surroundings.is_exporting(trace):
        variants.call_whole(trace, {variants.place_of(code)})


class _Call:
    def __init__(
        self, trace: Trace, callee: Any, real: Any, args: list[Value], kwargs: dict[str, Value]
    ) -> None:
        """`callee` is `real`, or else the variable of a library's function."""
        self._trace, self._callee, self._real = trace, callee, real
        self._args, self._kwargs = args, kwargs
        self._program = slicing.of(trace).program
        self._before = self._program.draws.copy()
        self._objects: list[Any] = []
        """The arguments that the prologue loads, as they are in this call."""
        self._given: Any = None
        self._is_host_code = callee is not real or self_contained.names_library(real.__code__)

    def decide(self) -> Value | None:
        found = decisions.decide(self._trace, self._step, self._devices, finish=self._finish)
        if found is None:
            self._program.draws = self._before
        return found

    def _step(self, slicer: Slicer) -> Step:
        trace, real = self._trace, self._real
        callee = real if self._callee is real else self._load(self._callee)
        args = [self._argument(one) for one in self._args]
        kwargs = {name: self._argument(one) for name, one in self._kwargs.items()}
        changed = surroundings.changed_objects(trace)
        reads_objects = not all(map(draws.is_generator, self._objects))
        reads_globals = self._callee is real and any(map(host_variables.is_global, changed))
        if (changed and reads_objects) or reads_globals:
            raise Refusal("the function may read what the trace has stored")
        self._given, self._may_draw = (callee, tuple(args), kwargs), self._reaches_generator()
        chain = drawing.of(trace).next_operand() if self._may_draw else None
        # The prologue of another graph may share the result, unless the call draws.
        cost = 0 if self._may_draw else SHARED_ELEMENTS
        self._result = slicer.call(host_values.call, [chain, callee, *args], kwargs, cost)
        # It may read globals, so it is never a constant.
        name = draws.SOURCE if self._may_draw else getattr(real, "__name__", "SciPy")
        self._result.sources |= {name}
        self._is_host_code |= self._may_draw
        if not self._is_host_code:
            self._check_modes()
        return slicer.call(host_values.as_tensors, [self._result, self._is_host_code], {}, 0)

    def _check_modes(self) -> None:
        if surroundings.changes_operators(self._trace):
            raise Refusal("the function is called under autocast, or a default device")

    def _reaches_generator(self) -> bool:
        """By its names, its arguments or their members. Any other way is refused as it runs."""
        members = [
            member
            for one in self._objects
            for space in (getattr(one, "__dict__", {}), *map(vars, type(one).__mro__))
            for name, member in space.items()
            if name in getattr(getattr(self._real, "__code__", None), "co_names", ())
        ]
        found = (getattr(one, "__func__", one) for one in (*self._objects, *members))
        return any(any(self_contained.generators_of(one)) for one in (self._real, *found))

    def _load(self, value: Value) -> Step:
        if not (source := guard_inputs.name_of(value)):
            raise Refusal("the function is given an object that the trace has made")
        return self._program.load(source)

    def _argument(self, value: Value) -> Any:
        value = value.realize()
        if values.is_array(value):
            return slicing.of(self._trace).call(
                host_values.as_array, [values.node_of(value)], {}, 0
            )
        if isinstance(number := carried_in(value), Number):
            if not number.has_one_type or number.estimate is not None:
                raise Refusal("the function is given a number that no tensor holds")
            return slicing.of(self._trace).call("item", [number.carrier.node], {}, 0)
        if values.is_tensor(value):
            self._check(value)
        if values.is_tensor(value) or values.is_symbol(value):
            return values.node_of(value)
        if (constant := values.as_immutable(value)) is not values.ABSENT:
            return constant
        kind = values.type_of(value)
        is_loaded = value.source and not surroundings.changed_objects(self._trace)
        if kind in (list, tuple, torch.Size) and not is_loaded:
            items = [self._argument(item) for item in self._trace.items(value)]
            if kind is torch.Size:
                return slicing.of(self._trace).call(torch.Size, [items], {}, 0)
            return items if kind is list else tuple(items)
        if self_contained.is_type(real := values.as_object(value)):
            return real
        self._objects.append(self._program.evaluate(step := self._load(value)))
        return step

    def _check(self, tensor: Value) -> None:
        example, is_library = values.example(tensor), self._callee is not self._real
        if is_library and (example.requires_grad or not example.is_cpu):
            raise Refusal("NumPy cannot read this tensor")
        if not values.is_plain_tensor(tensor) or (nodes.is_inexact(example) and not is_library):
            raise Refusal("the function is given a tensor of floats")
        if nodes.likely_size(example.numel()) > slicing.MOST_ELEMENTS:
            raise Refusal("the function is given a large tensor")

    def _devices(self, _: Step) -> Any:
        """Where each result belongs. Only a run on the devices of the arguments shows that."""
        slicer = slicing.of(self._trace)
        if not nodes.tensors_in(self._program.evaluate(self._result)):
            return None
        self._check_modes()  # They do not reach what NumPy computes.

        def real(value: Any) -> Any:
            if not isinstance(value, torch.fx.Node | Step):
                return value
            known = self._program.evaluate(
                value if isinstance(value, Step) else slicer.step_of(value)
            )
            if torch.is_tensor(known) and isinstance(value, torch.fx.Node):
                return known.to(nodes.example(value).device)
            return known

        with nodes.with_real_tensors(), self._before.copy() as again:
            callee, args, kwargs = map_aggregate(self._given, real)
            result = host_values.call(again, callee, *args, **kwargs)
        return map_aggregate(result, lambda leaf: leaf.device if torch.is_tensor(leaf) else None)

    def _finish(self, site: Trace, step: Step, value: Value) -> Value:
        for observe in breaks.entry_observers:  # The function may have held the runtime's calls.
            observe(site)
        if self._may_draw:
            drawing.of(site).append(site, self._result)
        return self._restored(site, self._result, value)

    def _restored(self, site: Trace, step: Step, value: Value) -> Value:
        """With copies: equal calls have one result, and the caller may write to its own."""
        program, real = self._program, self._program.evaluate(step)
        program.require(step, f"type({step}) is {program.text(type(real))}")
        if type(real) in (list, tuple):
            items = enumerate(site.items(value))
            made = [self._restored(site, program.add(f"{step}[{at}]"), one) for at, one in items]
            return site.call(type(real), values.tuple_of(made))
        if not values.is_tensor(value):
            return value
        if type(real) is float:
            return drawing.number_of(site, step, value)
        if torch.is_tensor(real):
            return site.emit("clone", value)
        array = host_variables.array_of(site, value)
        if not real.ndim:
            keep = functools.partial(
                _keep_inside, site, breaks.site_of(site), values.node_of(array)
            )
            breaks.when_complete(site, keep)
        return array


def _keep_inside(trace: Trace, site: breaks.Site, scalar: Node, module: GraphModule) -> None:
    if scalar in nodes.results_of(module.graph):
        breaks.take_back(trace, [site], Refusal("a scalar of NumPy would leave as a 0-d array"))
