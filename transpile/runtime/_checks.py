"""Raises from inside the graph, and leaves state as the original would have left it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.runtime import _effects, _exporting, _protection, _writes
from transpile.runtime._private import breaks, hooks, nodes, surroundings, terms, values
from transpile.runtime._private.operators import EFFECT
from transpile.runtime._private.terms import Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._snapshot import Inputs, Recipe, Snapshot

_LOST = "state that was changed earlier in the graph would be lost if it raised"
_CAUGHT = "a `try` around it would not see an exception from the graph"
_FAILURES = {
    **dict.fromkeys(("divmod", "floordiv", "mod", "truediv"), "division by zero"),
    "_fill": "value cannot be converted without overflow",
    "_look_up": "index out of range",
    "_reduce_nothing": "a reduction needs at least one element, and the mask chose none",
    "_too_large": "int too big to convert",
}
_WRITES = "_transpile_writes"


def run_if(
    trace: Trace, failed: Term, function: Callable[..., Any], numbers: list[Term], label: str = ""
) -> None:
    """Calls `function` on the values of `numbers` if `failed`, so that it raises what it does.

    `label` tells apart functions of one name.
    """
    if surroundings.is_exporting(trace):
        check_surroundings(trace)
        _exporting.add_assertion(trace, trace.value(failed), lambda: _failure(function), None)
        return
    snapshot = Snapshot(trace, may_run_any_code=True)
    snapshot.description += [getattr(function, "func", function).__name__, label]
    snapshot.tensors += numbers
    count = len(numbers)

    def call(inputs: Inputs) -> object:
        return function, [tensor.item() for tensor in inputs.tensors[:count]], {}

    check_surroundings(trace)
    emit(trace, trace.value(failed), snapshot, call)


def _failure(function: Callable[..., Any]) -> str:
    """What it means that a call of `function` fails, in words that need none of its values."""
    name = getattr(function, "func", function).__name__
    return _FAILURES.get(name, f"math domain or range error in {name.strip('_')}")


def check_surroundings(trace: Trace) -> None:
    if surroundings.is_inside_except(trace) and surroundings.is_exporting(trace):
        raise Refusal(_CAUGHT)
    if surroundings.is_exporting(trace) and not surroundings.may_be_suppressed(trace):
        return  # an exported program has no Python state to lose, and its assertions are ATen's
    _effects.check_surroundings(trace)
    if surroundings.is_inside_except(trace):
        raise Refusal(_CAUGHT)
    if surroundings.is_inside_try(trace):
        return  # its `finally` may put things back, which shows when the graph is complete
    if _writes.has_changed_objects(trace):
        raise Refusal(_LOST)


def emit(trace: Trace, failed: Value, snapshot: Snapshot, call: Recipe) -> Value:
    """`call` gives a function that may raise, with its arguments. Returns the token."""
    written = _writes.inputs_written(trace.graph)
    if written:
        call = _with_writes(snapshot, call, written)
    token = _effects.emit(trace, failed, snapshot, call)
    guards = trace.shared("guards", dict[Node, bool])
    if not guards:
        breaks.when_complete(trace, functools.partial(_finish, trace, guards))
    guards[values.node_of(token)] = torch.is_grad_enabled()
    if surroundings.is_inside_try(trace):
        breaks.when_complete(trace, functools.partial(_check_clean_up, trace, token))
    return token


def _finish(trace: Trace, guards: dict[Node, bool], module: GraphModule) -> None:
    if any(map(nodes.needs_gradient, module.graph.nodes)):
        hooks.wrap_compiled(trace, _despite_warnings)
    if written := _protection.protect(guards, module):
        inputs = list(module.graph.find_nodes(op="placeholder"))
        indices = {node.name: inputs.index(node) for node in written}
        hooks.wrap_compiled(trace, functools.partial(_making_writes, indices))


def _despite_warnings(_: GraphModule, compiled: hooks.Compiled) -> hooks.Compiled:
    """An autograd node that raises after an operator has warned comes out as a SystemError."""

    def run(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except SystemError as error:
            cause = error.__cause__ or error
        raise cause

    return run


def _check_clean_up(trace: Trace, token: Value, module: GraphModule) -> None:
    """An exception skips every `finally` in the graph, and every store. That must come out even."""
    later = [node for node in module.graph.nodes if node > values.node_of(token)]
    guards = trace.shared("guards", dict[Node, bool])
    if (
        surroundings.ends_in_break(trace)
        or _writes.has_changed_state(trace)
        or any(node.target is EFFECT and node not in guards for node in later)
    ):
        raise Refusal("a `finally` around it may do more than undo what the graph has changed")


def _with_writes(snapshot: Snapshot, call: Recipe, written: list[Node]) -> Recipe:
    """A compiler writes to inputs only as the graph ends, so the exception carries the values."""
    start, names = len(snapshot.tensors), [node.name for node in written]
    snapshot.tensors += [terms.of(node).detach() for node in written]
    snapshot.description.append(names)

    def run(inputs: Inputs, function: Any, *args: Any) -> None:
        try:
            function(*args)
        except BaseException as error:
            contents = (tensor.clone() for tensor in inputs.tensors[start:])
            vars(error)[_WRITES] = dict(zip(names, contents, strict=True))
            raise

    def call_with_writes(inputs: Inputs) -> object:
        function, args, _ = call(inputs)
        return run, [inputs, function, *args], {}

    return call_with_writes


def _making_writes(
    indices: dict[str, int], _: GraphModule, compiled: hooks.Compiled
) -> hooks.Compiled:
    """`indices` has the inputs that the graph writes, before a guard or after it."""

    def run(*inputs: Any) -> Any:
        restore_versions = nodes.keeping_versions(inputs[index] for index in indices.values())
        try:
            return compiled(*inputs)
        except BaseException as error:
            made = {indices[name]: new for name, new in vars(error).pop(_WRITES, {}).items()}
            keep_versions = nodes.keeping_versions(inputs[index] for index in made)
            restore_versions()
            keep_versions()
            with torch.no_grad():
                for index, contents in made.items():
                    # The write may have been in an arm that was not taken.
                    if not torch.allclose(inputs[index], contents, rtol=0, atol=0, equal_nan=True):
                        inputs[index].copy_(contents)
            raise

    return run
