"""Mutation analysis: which memory the nodes of a graph write to.

A tensor's version counter misses writes through `.data`, by `_foreach` operators and by batch norm.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from transpile.runtime._operators import audit
from transpile.runtime._private import nodes, replays, surroundings
from transpile.runtime._private.trace import Trace

AUGMENTED = {
    augmented: getattr(operator, f"__{name[3:]}")
    for name, augmented in vars(operator).items()
    if name.startswith("__i") and hasattr(operator, f"__{name[3:]}")
}
"""The plain operator for each augmented assignment, as `add` for `iadd`."""


def written_by_any(graph_nodes: Iterable[Node]) -> set[object]:
    written: set[object] = set()
    for node in filter(_may_write, graph_nodes):
        calls = audit.calls_of(node)
        is_unseen = calls is None and nodes.name_of(node).endswith("_")
        written |= audit.storages_of(node.all_input_nodes) if is_unseen else audit.written_by(calls)
    return written


def of_operands(node: Node) -> set[object]:
    """The memory that `node` may write: that of all operands, if its writes cannot all be seen."""
    if _may_write(node):
        replay = replays.replay_of(node)
        if replay.calls is None or len(replay.results) < len(replay.calls):  # as in instance norm
            return audit.storages_of(node.all_input_nodes)
    return written_by_any([node])


def inputs_written(graph: Graph) -> list[Node]:
    written = written_by_any(graph.nodes)
    return [
        node
        for node in graph.find_nodes(op="placeholder")
        if torch.is_tensor(tensor := nodes.example(node))
        and (nodes.version(tensor) or nodes.storage(tensor) in written)
    ]


def has_changed_state(trace: Trace) -> bool:
    """Whether the graph so far changes anything that its caller can see."""
    return has_changed_objects(trace) or bool(inputs_written(trace.graph))


def has_changed_objects(trace: Trace) -> bool:
    has_late_stores = surroundings.calls_after_graph(trace) or trace.shared(
        "late stores", list[object]
    )
    return bool(has_late_stores or surroundings.changed_objects(trace))


def _may_write(node: Node) -> bool:
    """A quick test that spares most nodes a second run."""
    name = nodes.name_of(node)
    return nodes.is_call(node) and (
        node.target in AUGMENTED
        or node.target is operator.setitem
        or nodes.is_operator(node)
        or name.endswith("_")
        or any(word in name for word in ("norm", "embedding"))
        or replays.writes_by_schema(name)
        or any(argument is True for argument in (*node.args, *node.kwargs.values()))
        or "out" in node.kwargs
    )
