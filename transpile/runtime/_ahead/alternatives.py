"""Chooses between deciding ahead and a select, a traced number or masked rows."""

from __future__ import annotations

import functools
from collections.abc import Callable

from transpile.runtime._ahead import bad_inputs, eligibility, python_reads
from transpile.runtime._private import breaks, nodes, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue import slicing
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import carried_by

Handler = Callable[[Trace], Value | None]


def instead_of_break(handler: Handler, parameter: str) -> Handler:
    """For a site that tests `parameter`. Once it is refused, Python makes that test itself."""

    def run(trace: Trace) -> Value | None:
        condition = trace.argument(parameter)
        truth = functools.partial(python_reads.truth_step, condition)
        if python_reads.is_tested(condition) and not surroundings.is_exporting(trace):
            trace.has_prologue = eligibility.step_for(trace, truth) is not None
        if not trace.has_prologue:
            return handler(trace)
        if breaks.is_refused(trace):
            return None
        if trace.entry == "guard":
            bad_inputs.note_guard(trace, truth, values.as_immutable(trace.argument("is_assert")))
        with breaks.refusing(trace, [breaks.site_of(trace)]):
            return handler(trace)

    return run


def instead_of_lift(handler: Handler) -> Handler:
    """Declines a lifted read that is better decided ahead, which spares the trace a new start."""
    return lambda trace: None if _is_better_ahead(trace) else handler(trace)


def _is_better_ahead(trace: Trace) -> bool:
    """It is where another visit was refused, and for an int once there is a prologue anyway."""
    function = trace.argument("function")
    tensors = list(filter(values.is_tensor, [function, *trace.items(trace.argument("args"))]))
    if not tensors:
        return False
    node, is_int = values.node_of(tensors[-1]), values.as_object(function) is int
    step = eligibility.step_for(trace, lambda slicer: slicer.step_of(node))
    trace.has_prologue = step is not None and (is_int or not nodes.is_inexact(nodes.example(node)))
    is_number = is_int or values.as_immutable(trace.argument("method")) in ("item", "tolist")
    is_cheap = is_number and nodes.is_integer(nodes.example(node))
    is_cheap = is_cheap and bool(slicing.of(trace).program.live)
    return trace.has_prologue and (is_cheap or breaks.is_refused(trace))


def give_way(trace: Trace) -> None:
    """For a graph break that a lifted read has caused. Retraces if that can be decided ahead."""
    carried = filter(None, map(carried_by, trace.output.graph.nodes))
    if sites := {site for one in carried for site in one.sites if site.has_prologue}:
        breaks.take_back(trace, sites, Refusal("Python code needs the value that it reads"))
