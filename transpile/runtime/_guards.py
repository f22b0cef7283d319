"""Checks that raise from inside the graph, and hold back what they protect."""

from __future__ import annotations

import functools

import torch
from torch.fx import Node

from transpile.runtime import _audit, _effects, _writes
from transpile.runtime._private import breaks, nodes, surroundings, values
from transpile.runtime._private.operators import EFFECT, FENCE
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._select import is_compound, truth_of
from transpile.runtime._snapshot import Inputs, Snapshot


def guard(trace: Trace) -> Value:
    is_assert = values.as_immutable(trace.argument("is_assert"))
    condition, thunk = trace.argument("condition"), trace.argument("thunk")
    truth = truth_of(trace, condition)
    try:
        return _add_guard(trace, truth, thunk, is_assert)
    except Refusal:
        message = _fixed_message(thunk)
        if not is_assert or message is None or is_compound(trace, condition):
            raise
        # Dynamo takes such an `assert` into the graph in this way, so the original had no break.
        trace.emit(nodes.ASSERT_ASYNC, truth, message)
        return truth


def _add_guard(trace: Trace, condition: Value, thunk: Value, is_assert: bool) -> Value:
    breaks.recall(trace)
    _check_surroundings(trace, is_assert)
    snapshot = Snapshot(trace, may_run_any_code=True)
    with _effects.harmlessly(trace):
        results = [] if values.as_immutable(thunk) is None else [snapshot.result_of(thunk)]
    snapshot.description.append(is_assert)

    def call(inputs: Inputs) -> object:
        made = [recipe(inputs) for recipe in results]
        return _raise, [AssertionError(*made)] if is_assert else made, {}

    failed = trace.emit(torch.logical_not, condition) if is_assert else condition
    token = _effects.emit(trace, failed, snapshot, call)
    guards = trace.shared("guards", dict[Node, bool])
    if not guards:
        breaks.when_complete(trace, functools.partial(_protect, guards))
    guards[values.node_of(token)] = torch.is_grad_enabled()
    breaks.refuse_if_tracing_fails(trace, "the code after it fails on the inputs that it rejects")
    return token


def _raise(error: BaseException) -> None:
    raise error


def _check_surroundings(trace: Trace, is_assert: bool) -> None:
    _effects.check_surroundings(trace)
    if surroundings.is_inside_try(trace):
        raise Refusal("a `try` around it would not see an exception from the graph")
    if _writes.has_changed_state(trace):
        raise Refusal("state that was changed earlier in the graph would be lost if it raised")
    if is_assert and surroundings.is_exporting(trace):
        raise Refusal("an exported program should not depend on this process")


def _fixed_message(thunk: Value) -> str | None:
    if values.as_immutable(thunk) is None:
        return "assertion error"
    code = values.code_of(thunk)
    is_literal = code and not code.co_names and not code.co_freevars
    return str(code.co_consts[-1]) if code and is_literal else None


def _protect(guards: dict[Node, bool], module: torch.fx.GraphModule) -> None:
    """A compiler orders effects only among themselves, so the rest must wait for a guard's token.

    `guards` holds each guard's node, and whether gradients are on there.
    """
    graph, token = module.graph, None
    written = _writes.inputs_written(graph)
    for node in list(filter(nodes.is_call, graph.nodes)):
        if node in guards:
            token = node
        elif token is not None and node.target is not EFFECT:
            calls = _audit.calls_of(node)
            if _audit.hazard_of(node, calls):
                _wait_for(token, node, calls)
    # No input is written ahead of a guard, so one fence after the last guard covers them all.
    token = max(guards)
    with graph.inserting_before(token.next):
        for source in written:
            hides_write = nodes.example(source).requires_grad and guards[token]
            if hides_write:
                nodes.add(graph, nodes.SET_GRAD_ENABLED, False)
            graph.call_function(FENCE, (token, source))
            if hides_write:
                nodes.add(graph, nodes.SET_GRAD_ENABLED, True)
    module.recompile()


def _wait_for(token: Node, node: Node, calls: list[nodes.Call] | None) -> None:
    """Feeds `node` copies that depend on `token`: of every index, or else of one operand."""
    shared = _audit.storages_of([node]) | _audit.written_by(calls)

    def can_be_copied(source: Node) -> bool:
        tensor = nodes.example(source)
        return (
            torch.is_tensor(tensor)
            and tensor.layout == torch.strided
            and nodes.storage(tensor) not in shared
            and (calls is not None or not nodes.version(tensor))
        )

    operands = list(filter(can_be_copied, node.all_input_nodes))
    indices = [source for source in operands if _is_integer(nodes.example(source))]
    takes_any_tensor = calls is not None or nodes.is_operator(node)
    graph = node.graph
    for source in indices or operands[:takes_any_tensor]:
        tensor, ready = nodes.example(source), token
        with graph.inserting_before(node):
            if nodes.example(token).device != tensor.device:
                ready = nodes.add(graph, torch.Tensor.to, token, tensor.device)
            zero = False if tensor.dtype == torch.bool else 0
            copy = nodes.add(graph, torch.where, ready, source, zero, like=source)
        node.replace_input_with(source, copy)


def _is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
