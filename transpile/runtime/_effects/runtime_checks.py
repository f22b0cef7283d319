"""Runtime checks: where a graph may raise, and yet leave the state that the original would."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from transpile.runtime._effects import eager_fallback, exporting, markers
from transpile.runtime._effects.message_values import Recipe, Snapshot
from transpile.runtime._graph.saved_state import State
from transpile.runtime._operators import mutations
from transpile.runtime._private import breaks, surroundings, values
from transpile.runtime._private.terms import Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Sites, carried_by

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


def emit(
    trace: Trace, failed: Value, snapshot: Snapshot, call: Recipe, assertion: str | None = None
) -> None:
    """`call` gives a function that may raise, with its arguments."""
    marker = markers.emit(trace, failed, snapshot, call, assertion=assertion)
    node = values.node_of(marker)
    if surroundings.is_inside_try(trace):  # its `finally` may put things back
        _watched(trace)[node] = _Check(_sites(trace), is_under_finally=True)
    elif mutations.has_changed_objects(trace):
        _watched(trace)[node] = _Check(_sites(trace), is_under_finally=False)


class _Check(NamedTuple):
    """One whose exception would skip Dynamo's stores, and every `finally` in the graph."""

    sites: Sites
    is_under_finally: bool


def _watched(trace: Trace) -> dict[Node, _Check]:
    if trace.is_first("checks after stores"):
        breaks.when_complete(trace, functools.partial(_leave_to_python, trace))
    return trace.shared("watched checks", dict[Node, _Check])


def _sites(trace: Trace) -> Sites:
    """Where there is no guard, the check is that of a traced number or of masked rows."""
    if trace.key:
        return frozenset([breaks.site_of(trace)])
    carried = filter(None, map(carried_by, trace.graph.nodes))
    return frozenset().union(*(one.sites for one in carried))


def _leave_to_python(trace: Trace, module: GraphModule) -> None:
    """If such a check fails, the graph is rolled back, and Python runs the frame again."""
    effects = markers.of(trace)
    is_even = not (surroundings.ends_in_break(trace) or mutations.has_changed_state(trace))
    messages = [node for node, effect in effects.items() if effect.is_message]
    checks = {
        node: check
        for node, check in _watched(trace).items()
        if not (check.is_under_finally and is_even) or any(one > node for one in messages)
    }
    if not checks:
        return
    if reason := State.of(trace, module, mutations.inputs_written(module.graph)).obstacle:
        refusal = Refusal(f"changes of state would be lost if it raised, and {reason}")
        sites = frozenset().union(*(check.sites for check in checks.values()))
        breaks.take_back(trace, sites or breaks.standing(trace), refusal)
    for node in checks:
        eager_fallback.replace_effect(trace, node)
