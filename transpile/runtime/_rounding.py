"""Makes conditions and arms see float16 values as they would be stored.

Inductor keeps float16 intermediates in float32, where they do not overflow. A break used to store
them. Without that, `if isinf(h).any():` would miss the very overflow that it is there for.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from transpile.runtime import _audit
from transpile.runtime._private import nodes, surroundings
from transpile.runtime._private.operators import STORED
from transpile.runtime._private.trace import Trace


def round_for_condition(trace: Trace, predicate: Node) -> None:
    """Rounds the floats from which the masks and counts behind `predicate` are made."""
    seen, stack = {predicate}, [predicate]
    while stack:
        node = stack.pop()
        round_inputs(trace, [node])
        for source in set(node.all_input_nodes) - seen:
            value = nodes.example(source)
            if torch.is_tensor(value) and not value.is_floating_point():
                seen.add(source)
                stack.append(source)


def round_inputs(trace: Trace, users: list[Node]) -> list[Node]:
    """Rounds what `users` take from the nodes before them. Returns the new nodes."""
    if surroundings.is_exporting(trace) or surroundings.is_in_function_transform():
        return []
    added = []
    for source in filter(_may_be_unrounded, _audit.inputs_of(users)):
        with trace.graph.inserting_before(users[0]):
            added.append(nodes.mark_as_copy(nodes.add(trace.graph, STORED, source, like=source)))
        for user in users:
            user.replace_input_with(source, added[-1])
    return added


def _may_be_unrounded(node: Node) -> bool:
    value = nodes.example(node)
    if not torch.is_tensor(value) or value.dtype != torch.float16 or node.target is STORED:
        return False
    inputs = _audit.storages_of(node.graph.find_nodes(op="placeholder"))
    return nodes.is_call(node) and (nodes.version(value) > 0 or nodes.storage(value) not in inputs)
