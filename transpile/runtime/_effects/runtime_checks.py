"""Runtime checks: where a graph may raise, and yet leave the state that the original would."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from transpile.runtime._effects import exporting, markers
from transpile.runtime._effects.message_values import Recipe, Snapshot
from transpile.runtime._operators import mutations
from transpile.runtime._private import breaks, surroundings, values
from transpile.runtime._private.terms import Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal

_FAILURES = {
    **dict.fromkeys(("divmod", "floordiv", "mod", "truediv"), "division by zero"),
    "_fill": "value cannot be converted without overflow",
    "_look_up": "index out of range",
    "_reduce_nothing": "a reduction needs at least one element, and the mask chose none",
    "_too_large": "int too big to convert",
}
"""For an exported assertion: what a function's failure means, in words that need no values."""


def run_if(
    trace: Trace, failed: Term, function: Callable[..., Any], numbers: list[Term], label: str = ""
) -> None:
    """Calls `function` on the values of `numbers` if `failed`, so that it raises what it does.

    `label` tells apart functions of one name.
    """
    check_surroundings(trace)
    name = getattr(function, "func", function).__name__
    if surroundings.is_exporting(trace):
        text = _FAILURES.get(name, f"math domain or range error in {name.strip('_')}")
        exporting.add_assertion(trace, trace.value(failed), lambda: text, None)
        return
    snapshot = Snapshot(trace, may_run_any_code=True)
    snapshot.description += [name, label]
    snapshot.numbers += numbers
    emit(trace, trace.value(failed), snapshot, lambda inputs: (function, inputs.numbers, {}))


def check_surroundings(trace: Trace) -> None:
    if surroundings.is_inside_except(trace):
        raise Refusal("a `try` around it would not see an exception from the graph")
    if surroundings.is_exporting(trace) and not surroundings.may_be_suppressed(trace):
        return  # an exported program has no Python state to lose, and its assertions are ATen's
    markers.check_surroundings(trace)
    if surroundings.is_inside_try(trace):
        return  # its `finally` may put things back, which shows when the graph is complete
    if mutations.has_changed_objects(trace):
        raise Refusal("state that was changed earlier in the graph would be lost if it raised")


def emit(
    trace: Trace, failed: Value, snapshot: Snapshot, call: Recipe, assertion: str | None = None
) -> None:
    """`call` gives a function that may raise, with its arguments."""
    marker = markers.emit(trace, failed, snapshot, call, assertion=assertion)
    if surroundings.is_inside_try(trace):
        breaks.when_complete(trace, functools.partial(_check_clean_up, trace, marker))


def _check_clean_up(trace: Trace, marker: Value, _: GraphModule) -> None:
    """An exception skips every `finally` in the graph, and every store. That must come out even."""
    later = (effect for node, effect in markers.of(trace).items() if node > values.node_of(marker))
    if (
        surroundings.ends_in_break(trace)
        or mutations.has_changed_state(trace)
        or any(effect.is_message for effect in later)
    ):
        raise Refusal("a `finally` around it may do more than undo what the graph has changed")
