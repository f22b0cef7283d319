"""Writes to `.data`, as in set-up from the first batch.

AOTAutograd drops the gradient of a weight that is assigned so, and fails in `backward` if one is
written so while gradients are on. Where a graph break kept such a write apart, both must work.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._graph import aliasing
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import (
    backend_chain,
    breaks,
    nodes,
    surroundings,
    terms,
    values,
    weight_data,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal

_ASSIGNED = "its data is assigned"


def begin(trace: Trace) -> None:
    if trace.is_first("data assignments") and not surroundings.is_exporting(trace):
        weight_data.replace_assignments(trace, _assign)
        breaks.when_complete(trace, functools.partial(_finish, trace))


def is_assigned(source: Node) -> bool:
    """For an input: whether the graph must write to a copy, which then becomes its `.data`."""
    return _ASSIGNED in source.meta


def keep_versions(trace: Trace, inputs: list[Node], written: list[Node]) -> None:
    """AOTAutograd counts a write to a buffer's `.data`, which fails an earlier `backward`."""
    writers = aliasing.writers_by_owner(written[0].graph) if written else {}
    indices = [inputs.index(node) for node in written if _keeps_version(node, writers.get(node))]

    def wrap(_: GraphModule, compiled: Compiled) -> Compiled:
        def run(*inputs: Any) -> Any:
            put_back = nodes.keeping_versions(inputs[index] for index in indices)
            results = compiled(*inputs)
            put_back()
            return results

        return run

    if indices:
        backend_chain.wrap(trace, Stage.GRAPH_WRAPPER, wrap)


def _keeps_version(source: Node, writers: list[Node] | None) -> bool:
    """Not if the graph's own `backward` saves it, which would remember the higher version."""
    if not (writers and all(map(_writes_data, writers))):
        return False
    memory = audit.storages_of([source])
    users = (one for one in source.graph.nodes if memory & audit.storages_of(one.all_input_nodes))
    return not any(map(nodes.needs_gradient, users))


def _writes_data(writer: Node) -> bool:
    return nodes.assigns_data(writer) or all(map(_is_data, aliasing.written_operands(writer)))


def _is_data(node: Node | None) -> bool:
    while node and node.target is not nodes.READ_DATA:
        node = aliasing.base_of(node)
    return node is not None


def _assign(frame: Any, owner: Value, value: Value) -> bool:
    if not (values.is_plain_tensor(owner) and values.is_plain_tensor(value)):
        return False
    trace, weight, new = Trace(frame), values.node_of(owner), values.node_of(value)
    is_nested = surroundings.is_in_transform(trace) or surroundings.is_inside_arm(trace)
    if is_nested or not (_is_weight(weight) and breaks.may_repair(trace)):
        return False
    if breaks.is_refused(trace) or not _are_alike(nodes.example(weight), nodes.example(new)):
        return False
    with weight_data.gradients_off(trace.graph):
        write = terms.of(weight).copy_(terms.of(new)).node
    weight.meta[_ASSIGNED] = True
    breaks.serve(trace)
    breaks.when_complete(trace, functools.partial(_check_unseen, write))
    return True


def _is_weight(node: Node) -> bool:
    return node.op == "placeholder" and nodes.needs_gradient(node) and nodes.example(node).is_leaf


def _are_alike(old: torch.Tensor, new: torch.Tensor) -> bool:
    return (
        (old.dtype, old.device, old.dim()) == (new.dtype, new.device, new.dim())
        and old.layout == new.layout == torch.strided
        and all(map(nodes.is_same_size, old.shape, new.shape))
        and nodes.same_strides(old, new)
    )


def _check_unseen(write: Node, _: GraphModule) -> None:
    """The program leaves the old memory as it was, and gives the weight that of the new value."""
    weight, new = write.all_input_nodes[0], write.all_input_nodes[-1]
    memory = audit.storages_of([weight, new])
    earlier = [node for node in write.graph.nodes if node < write]
    holders = [n for n in earlier if n is not weight and memory & audit.storages_of([n])]
    if (
        audit.storages_of([weight]) & mutations.written_by_any(earlier)
        or any(not nodes.is_call(one) or max(one.users, default=one) > write for one in holders)
        or any(user < write and nodes.needs_gradient(user) for user in weight.users)
        or memory & audit.storages_of(nodes.results_of(write.graph))
    ):
        raise Refusal("a weight's `.data` is assigned, and its old or new memory is in use")


def _finish(trace: Trace, module: GraphModule) -> None:
    weights = list(filter(_is_weight, module.graph.nodes))
    if not (weights and breaks.standing(trace)):
        return
    has_gradients, memory = surroundings.grad_enabled_at_entry(trace), audit.storages_of(weights)
    for node in list(filter(nodes.is_call, module.graph.nodes)):
        if node.target is nodes.SET_GRAD_ENABLED:
            has_gradients = bool(node.args[0])
        elif nodes.assigns_data(node) and (weight := node.all_input_nodes[0]) in weights:
            if any(user > node and nodes.needs_gradient(user) for user in weight.users):
                reason = "the graph assigns to the `.data` of a weight, and would lose its gradient"
                breaks.take_back_all(trace, Refusal(reason))
        elif has_gradients and _writes_unseen(node, memory):
            for place, is_on in (node, False), (node.next, True):
                with node.graph.inserting_before(place):
                    nodes.add(node.graph, nodes.SET_GRAD_ENABLED, is_on)
    module.recompile()


def _writes_unseen(node: Node, memory: set[object]) -> bool:
    """Whether it writes there through a tensor without gradients, and gives that none."""
    target = memory & audit.storages_of(node.all_input_nodes[:1])
    is_tracked = any(map(nodes.needs_gradient, node.all_input_nodes))
    return bool(target) and not is_tracked and bool(target & mutations.written_by_any([node]))
