"""Finds the `set_` nodes, Dynamo's own assignments to `.data`, that one graph would get wrong."""

from __future__ import annotations

from torch.fx import Graph, Node

from transpile.runtime._graph import aliasing, original_graphs
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import nodes, weight_data
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal


def check(trace: Trace, graph: Graph) -> None:
    """Refuses the graph for any such assignment."""
    for node in filter(nodes.assigns_data, graph.nodes):
        if original_graphs.of(trace).has_eager_frames:  # Those need rollback and recomputation.
            raise Refusal("a tensor's `.data` is assigned, where torch would run in eager mode")
        if _changes_shape(trace, node):
            raise Refusal("a tensor's `.data` is assigned another shape")
        if _uses_old_memory(node):
            raise Refusal("a tensor's `.data` is assigned, and its old memory is in use")


def targets(graph: Graph) -> set[Node]:
    """The tensors that get other memory. The real ones do so only as the graph ends."""
    return set().union(*map(_tensor_nodes, filter(nodes.assigns_data, graph.nodes)))


def _tensor_nodes(assignment: Node) -> list[Node]:
    """The earlier nodes that give the assigned tensor: its source, and operators in place."""
    tensor, graph = nodes.example(assignment), assignment.graph
    return [node for node in graph.nodes if node < assignment and nodes.example(node) is tensor]


def _changes_shape(trace: Trace, assignment: Node) -> bool:
    """Dynamo goes on with the shape that the input came with."""
    if (source := min(_tensor_nodes(assignment), default=assignment)).op != "placeholder":
        return False
    old = weight_data.shape_at_entry(trace, source)
    return not all(
        len(old) == new.dim() and all(map(nodes.is_same_size, old, new.shape))
        for new in nodes.tensors_of([assignment, *assignment.all_input_nodes[1:]])
    )


def _uses_old_memory(assignment: Node) -> bool:
    """AOTAutograd takes it for the new. So may the fake tensor, and only earlier views tell."""
    own, tensor = set(_tensor_nodes(assignment)), nodes.example(assignment)
    users = {user for node in own for user in node.users if user < assignment}
    if any(nodes.assigns_data(user) and user not in own for user in users):
        return True
    if any(
        own.intersection(aliasing.written_operands(n)) for n in users if not nodes.assigns_data(n)
    ):
        return True
    new = audit.storages_of(assignment.all_input_nodes[1:])
    views = (user for user in users - own if audit.are_views(audit.calls_of(user)))
    memory = audit.storages_of(views) - new
    others = [node for node in assignment.graph.nodes if nodes.example(node) is not tensor]
    holders = (node for node in others if memory & audit.storages_of([node]))
    return bool(memory & mutations.written_by_any(others)) or any(
        user.op == "output" or nodes.assigns_data(user) or nodes.needs_gradient(user)
        for node in holders
        for user in node.users
    )
