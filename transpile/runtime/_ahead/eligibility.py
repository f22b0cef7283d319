"""Whether a read may be decided ahead of the graph."""

from __future__ import annotations

import linecache
from collections.abc import Callable
from typing import Any

import torch

from transpile.runtime._ahead import bad_inputs, variants
from transpile.runtime._ahead.variants import Place
from transpile.runtime._private import autograd, breaks, guard_inputs, nodes, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._prologue import slicing
from transpile.runtime._prologue.program import Step, needed_for
from transpile.runtime._prologue.slicing import Slicer
from transpile.runtime._refusal import Refusal

MOST_LISTED = 64
"""How many numbers one read may give."""
Build = Callable[[Slicer], Step]
_MOST_STEPS = 4096


def note_site(trace: Trace) -> None:
    """Rewritten code asks for a repair here, whatever comments the function holds."""
    _marked(trace).add(surroundings.site(trace)[:2])


def _marked(trace: Trace) -> set[Place]:
    return trace.shared("marked", set[Place])


def key_of(place: Place) -> tuple[object, ...]:
    """All reads at one place are taken back together."""
    return "ahead", *place


def step_for(trace: Trace, build: Build) -> Step | None:
    """The step that `build` makes, if a prologue may have it. Nothing is run for that."""
    place, slicer = surroundings.site(trace)[:2], slicing.of(trace)
    if not breaks.may_repair(trace) or is_ignored(trace):
        return None
    bad_inputs.check_memory(trace)
    try:
        if reason := breaks.late_reason(trace, key_of(place)):
            raise Refusal(reason)
        step = build(slicer)
        if step.sources:
            _check_surroundings(trace)
        slicer.check_cost(step, slicing.MOST_OPERATORS if step.sources else _MOST_STEPS)
        if len(slicer.program.live) > _MOST_STEPS:
            raise Refusal("the prologue is too long")
    except Refusal as refusal:
        leave(trace, refusal)
        return None
    if breaks.listener:
        inputs = sorted({values.spelled(source).strip("`") for source in step.sources})
        breaks.listener.read_traced(place, tuple(inputs), "")
    return step


def is_known(trace: Trace, build: Build) -> bool:
    """Whether the prologue has this step already."""
    try:
        return build(slicer := slicing.of(trace)) in slicer.program.live
    except Refusal:
        return False


def check_value(trace: Trace, step: Step, real: Any) -> None:
    leaves = nodes.leaves(real)
    if any(map(torch.is_tensor, leaves)):
        _check_surroundings(trace)
        if surroundings.has_entered_inference_mode(trace):
            raise Refusal("torch fails on views of an input under `inference_mode` inside a graph")
    if any(isinstance(leaf, complex) for leaf in leaves):
        raise Refusal("it is a complex number")
    if step.sources and len(leaves) > MOST_LISTED:
        variants.call_whole(trace, variants.callers(trace))
        raise Refusal(f"it gives more than {MOST_LISTED} numbers")
    if any(type(leaf) is float for leaf in leaves) and _depends_on_changing_floats(trace, step):
        raise Refusal("it is a float that each call may change")


def leave(trace: Trace, refusal: Refusal) -> None:
    """Reports why the read at this point is not decided ahead."""
    place = surroundings.site(trace)[:2]
    breaks.log_withheld(trace, place)
    if breaks.listener:
        breaks.listener.read_traced(place, (), str(refusal))


def is_ignored(trace: Trace) -> bool:
    if surroundings.site(trace)[:2] in _marked(trace):
        return False
    code = surroundings.caller(trace).f_code
    last = max(line or 0 for _, _, line in code.co_lines())
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]
    return any("transpile:ignore" in line.replace(" ", "") for line in lines)


def _check_surroundings(trace: Trace) -> None:
    if surroundings.is_exporting(trace):
        raise Refusal("an exported program has no second graph for another outcome")
    if surroundings.is_in_function_transform() or not guard_inputs.runs_once(trace):
        raise Refusal("it is read inside `vmap`, `cond` or the like")
    if autograd.may_be_recomputed():
        raise Refusal("the call may be recomputed, and must then find the same graph")
    if reason := variants.why_given_up(trace, surroundings.site(trace)[:2]):
        raise Refusal(reason)


def _depends_on_changing_floats(trace: Trace, step: Step) -> bool:
    inputs = slicing.of(trace).inputs
    return any(
        nodes.example(node).requires_grad
        or (nodes.example(node).is_floating_point() and not guard_inputs.is_state(node))
        for node in (inputs[one] for one in needed_for([step]) if one in inputs)
    )
