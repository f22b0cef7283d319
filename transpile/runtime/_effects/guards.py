"""`raise` and `assert` under a test on a tensor, as nodes of the graph."""

from __future__ import annotations

import torch

from transpile.runtime._effects import exporting, markers, runtime_checks
from transpile.runtime._effects.message_values import Inputs, Recipe, Snapshot
from transpile.runtime._graph import truth_values
from transpile.runtime._private import breaks, nodes, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal


def guard(trace: Trace) -> Value | None:
    is_assert = values.as_immutable(trace.argument("is_assert"))
    condition, thunk = trace.argument("condition"), trace.argument("thunk")
    if not truth_values.depends_on_tensor(condition):
        return None
    is_bare = values.is_tensor(condition) and not truth_values.is_compound(trace, condition)
    # Dynamo takes such an `assert` into the graph, so the original had no break and no sync.
    assertion = _fixed_message(thunk) if is_assert and is_bare else None
    truth = truth_values.truth_of(trace, condition, is_read=assertion is None)
    try:
        breaks.recall(trace)
        if truth_values.known_truth(trace, truth) is is_assert:
            return truth
        if values.as_immutable(trace.argument("on_device")):
            _assert_on_device(trace, truth if is_assert else trace.emit(torch.logical_not, truth))
        else:
            _add_guard(trace, truth, thunk, is_assert, assertion)
    except Refusal:
        if assertion is None:
            raise
        trace.emit(nodes.ASSERT_ASYNC, truth, assertion)
    return truth


def _assert_on_device(trace: Trace, holds: Value) -> None:
    place = surroundings.site(trace)
    # Inductor pastes the message into C++ source.
    name = "".join(c for c in place.function if c.isascii() and (c.isalnum() or c == "_"))
    trace.emit(nodes.ASSERT_ASYNC, holds, f"the check on line {place.line} failed in {name}")


def _add_guard(
    trace: Trace, truth: Value, thunk: Value, is_assert: bool, assertion: str | None
) -> None:
    runtime_checks.check_surroundings(trace)
    failed = trace.emit(torch.logical_not, truth) if is_assert else truth
    if surroundings.is_exporting(trace):
        exporting.add_assertion(trace, failed, exporting.message_of(trace, thunk), thunk)
        return
    snapshot = Snapshot(trace, may_run_any_code=True)
    with markers.harmlessly(trace):
        results = [] if values.as_immutable(thunk) is None else [snapshot.result_of(thunk)]
    snapshot.description.append(is_assert)

    def call(inputs: Inputs) -> object:
        made = [recipe(inputs) for recipe in results]
        return _raise, [AssertionError(*made)] if is_assert else made, {}

    runtime_checks.emit(trace, failed, snapshot, call, assertion)
    breaks.refuse_if_tracing_fails(trace, "the code after it fails on the inputs that it rejects")


def check_all(trace: Trace, function: Value, args: list[Value], condition: Value) -> Value:
    """For torch's own checks: calls `function(*args)` if not all of `condition` is true."""
    runtime_checks.check_surroundings(trace)
    failed = trace.emit(torch.logical_not, trace.emit(torch.all, condition))
    if surroundings.is_exporting(trace):
        thunk = args[-1] if values.code_of(args[-1]) else values.constant(None)
        exporting.add_assertion(trace, failed, exporting.message_of(trace, thunk), thunk)
        return values.constant(None)
    snapshot = Snapshot(trace, may_run_any_code=True)

    def recipe_for(value: Value) -> Recipe:
        if values.closure_of(value) is None:
            return snapshot.of(value)
        message = snapshot.result_of(value)
        return lambda inputs: lambda: message(inputs)

    with markers.harmlessly(trace):
        callee, *recipes = map(recipe_for, [function, *args])

    def call(inputs: Inputs) -> object:
        return callee(inputs), [recipe(inputs) for recipe in recipes], {}

    runtime_checks.emit(trace, failed, snapshot, call)
    breaks.refuse_if_tracing_fails(trace, "the code after it fails on the inputs that it rejects")
    return values.constant(None)


def _raise(error: BaseException) -> None:
    raise error


def _fixed_message(thunk: Value) -> str | None:
    if values.as_immutable(thunk) is None:
        return "assertion error"
    code = values.code_of(thunk)
    is_literal = code and not code.co_names and not code.co_freevars
    return str(code.co_consts[-1]) if code and is_literal else None
