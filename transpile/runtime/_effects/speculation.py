"""Speculative execution: what a node could do if it ran ahead of a guard or a message."""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._graph import predication
from transpile.runtime._operators import audit, safe_operands
from transpile.runtime._private import nodes
from transpile.runtime._private.replays import Call

# Each runs its subgraphs at most once, and does nothing else.
_WRAPPERS = audit.names("""
    autograd_function_apply cond invoke_subgraph tag_activation_checkpoint wrap
    wrap_activation_checkpoint wrap_with_autocast wrap_with_set_grad_enabled
""")


def is_harmless(module: GraphModule, node: Node) -> bool:
    """Whether it neither fails on any values nor has an effect, but for writes and draws."""
    if nodes.is_higher_order(node):
        inner = (one for one in nodes.inside(module, node) if not nodes.is_higher_order(one))
        operators = filter(nodes.is_higher_order, [node, *nodes.inside(module, node)])
        return all(nodes.name_of(one) in _WRAPPERS for one in operators) and all(
            is_harmless(module, one) for one in inner
        )
    if node.target in (nodes.ASSERT_ASYNC, nodes.LOG_API_USAGE):
        return node.target is nodes.LOG_API_USAGE
    calls = audit.calls_of(node)
    others = calls and [call for call in calls if not (_is_plain_draw(call) or _is_foreach(call))]
    return bool(calls and not others) or not audit.hazard_of(node, others)


def has_remedy(node: Node) -> bool:
    """Whether other operands make it harmless."""
    calls = audit.calls_of(node)
    return node.target is nodes.ASSERT_ASYNC or bool(calls and audit.remedy_for(node, calls))


def make_harmless(node: Node, unless: Node) -> None:
    """For a node that has a remedy, at the graph's insertion point."""
    if node.target is nodes.ASSERT_ASYNC:
        predication.restrict_check(node, unless)
    elif harmless := audit.remedy_for(node, audit.calls_of(node) or []):
        predication.feed_harmless(node, harmless, unless)


def may_raise(module: GraphModule, node: Node) -> bool:
    """A device-side assert does not count: nothing can be read from the device after it."""
    if is_harmless(module, node):
        return False
    if node.target is nodes.ASSERT_ASYNC:
        return nodes.example(node.all_input_nodes[0]).is_cpu  # type: ignore[no-any-return]
    failing = audit.failing_calls(nodes.name_of(node), audit.calls_of(node) or [])
    return not has_remedy(node) or any(map(safe_operands.raises_on_values, failing))


def writes_values_only(node: Node) -> bool:
    """For a node that writes: whether copying the old values back undoes that."""
    calls = audit.calls_of(node)
    return calls is not None and not any(torch.Tag.inplace_view in call.tags for call in calls)


def _is_plain_draw(call: Call) -> bool:
    """One that takes no rate or probability from a tensor, which it would check."""
    if not audit.is_random(call):
        return False
    fills = call.name.endswith("_") or isinstance(call.arguments.get("p"), float)
    if fills and len(call.operands) == 1:
        return True
    return call.name.startswith(("rand", "_scaled_dot_product"))


def _is_foreach(call: Call) -> bool:
    """On floats, as in an optimiser's step."""
    operands = call.operands
    return call.name.startswith("_foreach_") and all(t.is_floating_point() for t in operands)
