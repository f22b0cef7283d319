"""A branch on a tensor: both arms go into the graph, and `torch.where` picks between them."""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch
from torch.fx import Node

from transpile.runtime import _audit, _copies, _gradients, _rounding
from transpile.runtime._merge import Merger
from transpile.runtime._private import breaks, nodes, surroundings, values
from transpile.runtime._private.arms import Arm, tracing_arm
from transpile.runtime._private.operators import EFFECT
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal


def where(trace: Trace) -> Value:
    if any(surroundings.is_running(trace, trace.argument(arm)) for arm in ("then", "otherwise")):
        raise Refusal("an arm is recursive, and only the condition ends the recursion")
    operands = trace.items(trace.argument("operands"))
    caches = [values.as_immutable(name) for name in trace.items(trace.argument("caches"))]
    return _branch(
        trace,
        truth_of(trace, trace.argument("condition")),
        lambda: trace.call(trace.argument("then"), *operands),
        lambda: trace.call(trace.argument("otherwise"), *operands),
        caches,
    )


def connect(trace: Trace) -> Value:
    """`and` and `or` are branches too: the right side must be harmless when it is not needed."""
    first = truth_of(trace, trace.argument("first"))

    def right_side() -> Value:
        second = trace.call(trace.argument("second"))
        if not values.is_tensor(second):
            truth = values.as_immutable(trace.call(bool, second))
            if truth is values.ABSENT:
                raise Refusal("the truth of the right side is not known while tracing")
            return trace.emit(torch.full_like, first, truth)
        if values.example(second).numel() != 1:
            raise Refusal("the right side does not have exactly one element")
        return trace.emit("to", truth_of(trace, second), values.example(first).device)

    if values.as_immutable(trace.argument("is_and")):
        return _as_compound(trace, _branch(trace, first, right_side, lambda: first))
    return _as_compound(trace, _branch(trace, first, lambda: first, right_side))


def negate(trace: Trace) -> Value:
    truth = truth_of(trace, trace.argument("condition"))
    return _as_compound(trace, trace.emit(torch.logical_not, truth))


def _as_compound(trace: Trace, predicate: Value) -> Value:
    trace.shared("compound", set[Node]).add(values.node_of(predicate))
    return predicate


def is_compound(trace: Trace, condition: Value) -> bool:
    """Whether the original asked a tensor for its truth on the way to `condition`."""
    return values.node_of(condition) in trace.shared("compound", set[Node])


def truth_of(trace: Trace, condition: Value) -> Value:
    """A new 0-d boolean tensor, which later writes to `condition` do not reach."""
    if values.type_of(condition) not in (torch.Tensor, torch.nn.Parameter):
        raise Refusal("the condition is of a tensor subclass")
    if values.example(condition).dim():
        condition = trace.emit("reshape", condition, ())
    predicate = trace.emit(torch.ne, condition, 0)
    _rounding.round_for_condition(trace, values.node_of(predicate))
    return predicate


def _branch(
    trace: Trace,
    predicate: Value,
    then: Callable[[], Value],
    otherwise: Callable[[], Value],
    caches: Collection[str] = (),
) -> Value:
    breaks.recall(trace)
    taken = values.node_of(predicate), values.node_of(trace.emit(torch.logical_not, predicate))
    first, first_result = _trace_arm(trace, then, taken[0])
    second, second_result = _trace_arm(trace, otherwise, taken[1])
    merger = Merger(trace, predicate)
    result = merger.merge(first_result, second_result, "the result")
    merger.merge_stores(first, second, caches)
    selects = [selection.node for selection in merger.selections]
    _copies.watch(trace, merger, first, second)
    for arm in (first, second):
        arm.nodes[:0] = _rounding.round_inputs(trace, arm.nodes)
    tracked = [select for select in selects if nodes.example(select).requires_grad]
    if tracked and torch.is_grad_enabled():
        recomputed = _gradients.gate_arms((first.nodes, second.nodes), taken, tracked)
        if recomputed:
            breaks.when_complete(trace, _refuse_gradient_observers)
    return result


def _trace_arm(trace: Trace, run: Callable[[], Value], taken: Node) -> tuple[Arm, Value]:
    with tracing_arm(trace) as arm:
        result = run()
    _audit.check_arm(arm.nodes)
    for effect in (node for node in arm.nodes if node.target is EFFECT):
        with trace.graph.inserting_before(effect):
            own = effect.args[0]
            when = taken if own is None else nodes.add(trace.graph, torch.logical_and, taken, own)
        effect.update_arg(0, when)
    return arm, result


def _refuse_gradient_observers(module: torch.fx.GraphModule) -> None:
    """They would miss the gradient of a producer that an arm has computed again."""
    for node in filter(nodes.is_call, module.graph.nodes):
        if nodes.name_of(node) in {"grad", "register_hook", "retain_grad"}:
            raise Refusal(f"`{nodes.name_of(node)}` may watch a tensor that only one arm uses")
