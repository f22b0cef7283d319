"""Data dependencies that order nodes after a guard. A compiler orders only effects."""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import nodes, replays, surroundings
from transpile.runtime._private.operators import EFFECT, FENCE
from transpile.runtime._private.trace import Trace


def protect(trace: Trace, tokens: list[Node], module: GraphModule, inputs: list[Node]) -> None:
    """`tokens` are the nodes that may raise, and `inputs` those that the graph writes."""
    has_gradients, stretches = surroundings.grad_enabled_at_entry(trace), dict[Node, list[Node]]()
    stretch: list[Node] = []
    with_gradients = set()
    for node in filter(nodes.is_call, module.graph.nodes):
        if node.target is nodes.SET_GRAD_ENABLED:
            has_gradients = bool(node.args[0])
        if node in tokens:
            stretch = stretches[node] = []
            with_gradients |= {node} if has_gradients else set()
        elif node.target is not EFFECT:
            stretch.append(node)
    for token, stretch in stretches.items():
        written = mutations.written_by_any(stretch)
        for node in stretch:
            calls = audit.calls_of(node)
            if audit.hazard_of(node, calls):
                _wait_for(token, node, calls)
        with module.graph.inserting_before(token.next):
            for source in inputs:
                # The last guard also covers writes that only a version counter shows.
                if nodes.storage(nodes.example(source)) in written or token is tokens[-1]:
                    _fence(token, source, token in with_gradients)


def _fence(token: Node, source: Node, grad_enabled: bool) -> None:
    hides_write = grad_enabled and nodes.example(source).requires_grad
    if hides_write:
        nodes.add(token.graph, nodes.SET_GRAD_ENABLED, False)
    token.graph.call_function(FENCE, (token, source))
    if hides_write:
        nodes.add(token.graph, nodes.SET_GRAD_ENABLED, True)


def _wait_for(token: Node, node: Node, calls: list[replays.Call] | None) -> None:
    """Feeds `node` copies that depend on `token`: of every index, or else of one operand."""
    if any(call.name == "wait_tensor" for call in calls or ()):
        return  # a copy would read the result of a collective before it has arrived
    shared = audit.storages_of([node]) | audit.written_by(calls)

    def can_be_copied(source: Node) -> bool:
        tensor = nodes.example(source)
        return (
            torch.is_tensor(tensor)
            and tensor.layout == torch.strided
            and nodes.storage(tensor) not in shared
            and (calls is not None or not nodes.version(tensor))
        )

    operands = list(filter(can_be_copied, node.all_input_nodes))
    indices = [source for source in operands if nodes.is_integer(nodes.example(source))]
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
