"""Predication: lets an arm write in place, have effects, and run operators that can fail."""

from __future__ import annotations

import functools
import operator

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._graph import aliasing, node_tags
from transpile.runtime._operators import audit, mutations, safe_operands
from transpile.runtime._private import breaks, nodes, surroundings, terms
from transpile.runtime._private.arms import Arm
from transpile.runtime._private.operators import EFFECT
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal


def make_total(arm: Arm, node: Node, harmless: safe_operands.Harmless, taken: Node) -> None:
    """Feeds `node` harmless operands when its arm is not taken."""
    before = node.prev
    feed_harmless(node, harmless, taken)
    while (before := before.next) is not node:
        arm.nodes.insert(arm.nodes.index(node), before)


def feed_harmless(node: Node, harmless: safe_operands.Harmless, unless: Node) -> None:
    shared = audit.storages_of([node]) | audit.written_by(audit.calls_of(node))
    with node.graph.inserting_before(node):
        for source in node.all_input_nodes:
            operand = terms.of(source)
            is_free = terms.is_tensor(operand) and nodes.storage(operand.example) not in shared
            if is_free and (value := harmless(operand)) is not None:
                node.replace_input_with(source, _select(unless, operand, value))


def _select(condition: Node, first: terms.Term, second: terms.Term) -> Node:
    when, device = terms.of(condition), first.example.device
    when = when if when.example.device == device else when.to(device)
    return terms.make(condition.graph, torch.where, when, first, second).node  # type: ignore[no-any-return]


def restrict_effects(arm: Arm, taken: Node) -> None:
    """Guards, messages and device-side asserts inherit the arm's condition."""
    for node in arm.nodes:
        with node.graph.inserting_before(node):
            if node.target is EFFECT and node.args[0] is None:
                node.update_arg(0, taken)
            elif node.target in (EFFECT, nodes.ASSERT_ASYNC):
                restrict_check(node, taken)


def restrict_check(node: Node, reached: Node) -> None:
    """At the graph's insertion point."""
    when, own = _on_one_device(terms.of(reached), terms.of(node.args[0]))  # type: ignore[arg-type]
    node.update_arg(0, (when & own if node.target is EFFECT else ~when | (own != 0)).node)


def _on_one_device(first: terms.Term, second: terms.Term) -> tuple[terms.Term, terms.Term]:
    """Never the CPU if one of them is elsewhere, since that would sync."""
    device = (second if first.example.is_cpu else first).example.device
    return first.to(device), second.to(device)


def redirect_writes(
    trace: Trace, arms: tuple[Arm, Arm], taken: tuple[Node, Node]
) -> dict[Node, Node]:
    """Gives each arm its own copy of an outer tensor that either writes, and writes one back.

    Returns each such tensor with the select between its copies.
    """
    written = set().union(*(audit.outer_writes(arm.nodes) for arm in arms))
    inputs = [source for arm in arms for source in audit.inputs_of(arm.nodes)]
    groups: dict[object, list[Node]] = {}
    for source in dict.fromkeys(inputs):
        for storage in audit.storages_of([source]) & written:
            groups.setdefault(storage, []).append(source)
    selects, conditions, predicate = {}, {}, taken[0]
    for storage, sources in groups.items():
        _check_writable(sources, arms)
        if not (surroundings.is_exporting(trace) or surroundings.is_in_transform(trace)):
            conditions[sources[0]] = _when_written(storage, arms, taken)
        elif not surroundings.is_exporting(trace):
            _check_not_saved_outside(trace, sources[0])
        copies = [_private_copy(arm, sources) for arm in arms]
        selects[sources[0]] = _select(predicate, *map(terms.of, copies))
    for outer, select in selects.items():
        node_tags.mark_as_select(select)
        write = trace.graph.call_method("copy_", (outer, select))
        write.meta["example_value"] = nodes.example(outer)
        if condition := conditions.get(outer):
            node_tags.mark_as_written_if(write, condition)
    if selects:
        breaks.when_complete(trace, functools.partial(_check_backward, predicate))
    return selects


def _when_written(storage: object, arms: tuple[Arm, Arm], taken: tuple[Node, Node]) -> Node | None:
    """None if both arms always write it."""
    cases = []
    for arm, when in zip(arms, map(terms.of, taken), strict=True):
        writers = [
            node
            for node in arm.nodes
            if storage in mutations.written_by_any([node]) and not _works_on_copy(node, storage)
        ]
        inner = [condition for node in writers if (condition := node_tags.condition_of_write(node))]
        if len(inner) < len(writers):
            cases.append(when)
        else:
            cases += [operator.and_(*_on_one_device(when, terms.of(one))) for one in inner]
    if [case.node for case in cases] == list(taken):
        return None
    return functools.reduce(lambda a, b: operator.or_(*_on_one_device(a, b)), cases).node  # type: ignore[no-any-return]


def _works_on_copy(node: Node, storage: object) -> bool:
    """As a write in a nested arm does."""
    operands = (one for one in node.all_input_nodes if storage in audit.storages_of([one]))
    return all(aliasing.owner_of(operand).target is torch.clone for operand in operands)


def _private_copy(arm: Arm, sources: list[Node]) -> Node:
    users = [node for node in arm.nodes if set(sources).intersection(node.all_input_nodes)]
    if not users:
        return sources[0]
    with sources[0].graph.inserting_before(arm.nodes[0]):
        copy = nodes.add(sources[0].graph, torch.clone, sources[0], like=sources[0])
    node_tags.mark_as_copy(copy)
    for user in users:
        for source in sources:
            user.replace_input_with(source, copy)
    arm.nodes.insert(0, copy)
    return copy


def _check_writable(sources: list[Node], arms: tuple[Arm, Arm]) -> None:
    tensor = nodes.example(sources[0])
    if not torch.is_tensor(tensor) or any(nodes.example(one) is not tensor for one in sources):
        raise Refusal("an arm writes in place to a tensor, and uses another view of it")
    if tensor.layout != torch.strided or not nodes.is_dense(tensor):
        raise Refusal("an arm writes in place to a tensor that is sparse or not dense in memory")
    arm_nodes = [node for arm in arms for node in arm.nodes]
    switches_mode = any(node.target is nodes.SET_GRAD_ENABLED for node in arm_nodes)
    if tensor.requires_grad and (switches_mode or torch.is_grad_enabled()):
        calls = (call for node in arm_nodes for call in audit.calls_of(node) or ())
        written = [
            t for call in calls for t in call.written if nodes.storage(t) == nodes.storage(tensor)
        ]
        if switches_mode or tensor.is_leaf or not all(t.requires_grad for t in written):
            raise Refusal(
                "an arm writes in place to a tensor with gradients, and autograd does not record it"
            )


def _check_not_saved_outside(trace: Trace, source: Node) -> None:
    """The write now happens on every call, and an earlier graph may have saved this input."""
    storages = audit.storages_of([source])
    for node in trace.output.graph.find_nodes(op="placeholder"):
        if storages & audit.storages_of([node]) and (
            not nodes.example(node).is_leaf
            or (surroundings.is_resumed(trace) and surroundings.grad_enabled_at_entry(trace))
        ):
            raise Refusal("an arm overwrites a tensor that a gradient before this graph may need")


def _check_backward(predicate: Node, module: GraphModule) -> None:
    """The write now happens on every call, and autograd refuses a tensor that it had saved."""
    earlier = (node for node in predicate.graph.nodes if node < predicate)
    if nodes.backward_obstacle(nodes.tensors_of(earlier), []):
        raise Refusal("an arm overwrites a tensor that an earlier gradient needs")
