"""If-conversion: both arms go into the graph, and `torch.where` picks between them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from transpile.runtime._autograd import arm_gradients
from transpile.runtime._branches import alias_checks, conditional_arms, lazy_modules
from transpile.runtime._branches.merging import Merger
from transpile.runtime._effects import eager_fallback, exporting
from transpile.runtime._export import cond_fallback, dynamic_sizes
from transpile.runtime._graph import deferred_stores, outlining, predication, traced_numbers
from transpile.runtime._graph.truth_values import (
    as_compound,
    depends_on_tensor,
    known_truth,
    static_truth,
    truth_of,
)
from transpile.runtime._private import breaks, hooks, nodes, resume, surroundings, values
from transpile.runtime._private.arms import Arm, tracing_arm
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import carried_in
from transpile.runtime._symbolic import dispatch, mask_indexing, metadata_queries


def where(trace: Trace) -> Value | None:
    if not depends_on_tensor(trace.argument("condition")):
        return None
    resume.before_call(trace, _as_tensor)
    if any(surroundings.is_running(trace, trace.argument(arm)) for arm in ("then", "otherwise")):
        raise Refusal("an arm is recursive, and only the condition ends the recursion")
    operands = trace.items(trace.argument("operands"))
    return _branch(
        trace,
        truth_of(trace, trace.argument("condition")),
        lambda: trace.call(trace.argument("then"), *operands),
        lambda: trace.call(trace.argument("otherwise"), *operands),
    )


def _as_tensor(trace: Trace, condition: Value) -> Value:
    number = carried_in(condition)
    return trace.value(traced_numbers.truth(number)) if number else condition


def connect(trace: Trace) -> Value | None:
    """`and` and `or` are branches too: the right side must be harmless when it is not needed."""
    if not depends_on_tensor(trace.argument("first")):
        return None
    first = truth_of(trace, trace.argument("first"))

    def right_side() -> Value:
        second = trace.call(trace.argument("second"))
        if not depends_on_tensor(second):
            return trace.emit(torch.full_like, first, static_truth(trace, second))
        if values.is_tensor(second) and values.example(second).numel() != 1:
            raise Refusal("the right side does not have exactly one element")
        truth = truth_of(trace, second)
        if values.example(first).is_cpu and not values.example(truth).is_cpu:
            raise Refusal("each call would make a host-device sync that short-circuiting can avoid")
        return trace.emit("to", truth, values.example(first).device)

    if values.as_immutable(trace.argument("is_and")):
        return as_compound(trace, _branch(trace, first, right_side, lambda: first))
    return as_compound(trace, _branch(trace, first, lambda: first, right_side))


def negate(trace: Trace) -> Value | None:
    if not depends_on_tensor(trace.argument("condition")):
        return None
    breaks.recall(trace)
    truth = truth_of(trace, trace.argument("condition"))
    if (known := known_truth(trace, truth)) is not None:
        return values.constant(not known)
    return as_compound(trace, trace.emit(torch.logical_not, truth))


def _branch(
    trace: Trace,
    predicate: Value,
    then: Callable[[], Value],
    otherwise: Callable[[], Value],
) -> Value:
    breaks.recall(trace)
    eager_fallback.keep_handlers(trace)
    hooks.allow_buffer_assignment(trace)
    lazy_modules.watch(trace)
    if (known := known_truth(trace, predicate)) is not None:
        with dispatch.reading_operands(trace):
            return then() if known else otherwise()
    conditions = predicate, trace.emit(torch.logical_not, predicate)
    taken = values.node_of(conditions[0]), values.node_of(conditions[1])
    first, first_result = _trace_arm(trace, then, conditions[0])
    second, second_result = _trace_arm(trace, otherwise, conditions[1])
    if surroundings.is_exporting(trace):
        exporting.fetch_ahead_of(taken[0])
    starts = list(map(functools.partial(conditional_arms.begin, trace), (first, second), taken))
    written = predication.redirect_writes(trace, (first, second), taken)
    merger = Merger(trace, conditions, list(written))
    result = merger.merge(first_result, second_result, "the result")
    merger.merge_stores(first, second)
    deferred_stores.schedule(trace)
    selects = [*written.values(), *merger.selects]
    metadata_queries.watch(trace, selects)
    alias_checks.watch(trace, merger.selects, (first, second))
    if surroundings.is_exporting(trace):
        exporting.refuse_stored(trace, selects)
        exporting.gate_when_recorded(trace, taken, selects)
    if first.is_unsafe or second.is_unsafe or merger.has_unequal_sizes:
        cond_fallback.enclose(trace, (first, second), taken[0])
    tracked = list(filter(nodes.needs_gradient, selects))
    if tracked and torch.is_grad_enabled():
        try:
            if arm_gradients.gate_arms((first.nodes, second.nodes), taken, tracked, trace):
                breaks.when_complete(trace, _refuse_gradient_observers)
        except Refusal:
            if not surroundings.is_exporting(trace):  # there the recorded graph gets the rest
                raise
            arm_gradients.gate_inputs((first.nodes, second.nodes), taken, tracked)
    for start, arm in zip(starts, (first, second), strict=True):
        if start:
            outlining.mark(start, arm.nodes[-1])
    return result


def _trace_arm(trace: Trace, run: Callable[[], Value], condition: Value) -> tuple[Arm, Value]:
    taken, earlier_stores = values.node_of(condition), len(deferred_stores.waiting(trace))
    with (
        exporting.minding_sizes_of_arm(trace, taken),
        dispatch.reading_operands(trace),
        mask_indexing.own_masks(trace),
        tracing_arm(trace) as arm,
    ):
        result = run()
    try:
        partial = conditional_arms.check(trace, arm)
        if surroundings.is_exporting(trace) and dynamic_sizes.may_fail(arm.nodes):
            raise Refusal("an arm may fail on a dynamic size of 0 or 1")
    except Refusal:
        if not surroundings.is_exporting(trace) or surroundings.is_in_transform(trace):
            raise
        partial, arm.is_unsafe = {}, True
    for node, harmless in partial.items():
        predication.make_total(arm, node, harmless, taken)
    predication.restrict_effects(arm, taken)
    deferred_stores.restrict(trace, earlier_stores, condition)
    return arm, result


def _refuse_gradient_observers(module: torch.fx.GraphModule) -> None:
    """They would miss the gradient of a producer that an arm has computed again."""
    for node in filter(nodes.is_call, module.graph.nodes):
        if nodes.name_of(node) in {"grad", "register_hook", "retain_grad"}:
            raise Refusal(f"`{nodes.name_of(node)}` may watch a tensor that only one arm uses")
