"""Changes a `torch.cond` in the graph that export records."""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node

from transpile.runtime._export.gradient_reach import draws, is_inexact, subgraphs_of
from transpile.runtime._private import nodes, recorded_nodes


def split(node: Node) -> list[Node]:
    """Gives each float result of a `cond` a call of its own. Any other node stays as it is.

    Its backward pass feeds zeros to the results that nobody differentiates, where they can become
    NaN, and fails beside a result that has no gradient.
    """
    if node.target is not nodes.COND or draws(node) or node.meta.get("unbacked_bindings"):
        return [node]
    items = sorted(node.users)
    groups = [[item] for item in items if is_inexact(item)]
    groups += filter(None, [[item for item in items if not is_inexact(item)]])
    if not groups or len(recorded_nodes.held_by(node)) == len(groups[0]):
        return [node]
    with node.graph.inserting_before(node):
        parts = [_part(node, group) for group in groups]
    fetches: Any = node.args[1:3]
    for old in (node, *fetches):
        node.graph.erase_node(old)
    return parts


def _part(cond: Node, items: list[Node]) -> Node:
    places: list[Any] = [item.args[1] for item in items]
    fetches = []
    for fetch, branch in zip(cond.args[1:3], subgraphs_of(cond), strict=True):
        graph = Graph()
        results: Any = graph.graph_copy(branch.graph, {})
        graph.output(tuple(results[at] for at in places))
        recorded_nodes.erase_unused(list(filter(nodes.is_call, graph.nodes)))
        fetches.append(recorded_nodes.add_subgraph(fetch, str(places[0]), graph))  # type: ignore[arg-type]
    part = cond.graph.node_copy(cond)
    part.args = (cond.args[0], *fetches, cond.args[3])
    part.meta["val"] = tuple(map(recorded_nodes.held_by, items))
    for at, item in enumerate(items):
        item.args = part, at
    return part


def replace_operands(cond: Node, side: int, copies: dict[Node, Node]) -> None:
    """Has one branch read `copies`. Where the other needs the original, both become operands."""
    branches, operands = subgraphs_of(cond), list[Any](cond.args[3])  # type: ignore[arg-type]
    for at, operand in enumerate(list(operands)):
        inner = [branch.graph.find_nodes(op="placeholder")[at] for branch in branches]
        if operand not in copies or not inner[side].users:
            continue
        if inner[1 - side].users:
            operands.append(copies[operand])
            inner[side].replace_all_uses_with(list(map(_another_input, inner))[side])
        else:
            operands[at] = copies[operand]
    cond.update_arg(3, tuple(operands))
    for branch in branches:
        branch.recompile()


def _another_input(like: Node) -> Node:
    with like.graph.inserting_after(like.graph.find_nodes(op="placeholder")[-1]):
        added = like.graph.placeholder(f"{like.name}_again")
    added.target, added.meta = added.name, dict(like.meta)
    return added
