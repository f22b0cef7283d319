"""Write-after-read hazards: keeps a read of an input from seeing the graph's later write.

Inductor drops copies, and AOTAutograd computes values again in `backward`. Neither minds such a
write. A break between the read and the write hid that.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import nodes
from transpile.runtime._private.operators import FENCE, STORED
from transpile.runtime._private.replays import Call

_COPIES = audit.names("""
    _to_copy _unsafe_view cat ceil clone constant_pad_nd copy copy_ floor repeat round slice_scatter
    stack trunc
""")
_ARITHMETIC = audit.names("add div mul pow sub")


def prevent(module: GraphModule, written: list[Node], has_gradients: bool) -> None:
    """`written` are the inputs that the graph itself writes."""
    memory = audit.storages_of(written)
    users = [
        node
        for node in filter(nodes.is_call, module.graph.nodes if memory else ())
        if memory & audit.storages_of(node.all_input_nodes) and node.target is not FENCE
    ]
    writes = {node: mutations.of_operands(node) for node in users}
    for node in (node for node in users if not nodes.is_higher_order(node)):
        calls = audit.calls_of(node) or []
        # While it trains, batch norm only updates its running statistics.
        updated = audit.written_by([call for call in calls if "batch_norm" in call.name])
        if has_gradients and (memory - updated) & audit.storages_of(node.all_input_nodes):
            nodes.forbid_recomputation(node)
        for source in node.all_input_nodes if _may_be_dropped(node, calls) else ():
            own = memory & audit.storages_of([source]) - audit.storages_of([node]) - writes[node]
            writers = [one for one in users if own & writes[one]]
            if writers and node < writers[-1] and not (node < writers[0] and _only_leaves(node)):
                with module.graph.inserting_before(node):
                    node.replace_input_with(source, nodes.add(module.graph, STORED, source))
    module.recompile()


def _may_be_dropped(node: Node, calls: list[Call]) -> bool:
    steps = [call for call in calls if not call.is_view and call.namespace == "aten"]
    return bool(steps) and all(
        call.name in _COPIES or (call.name in _ARITHMETIC and any(map(_may_be_neutral, node.args)))
        for call in steps
    )


def _may_be_neutral(operand: Any) -> bool:
    if isinstance(operand, Node):
        return all(one.op != "placeholder" for one in nodes.ancestors([operand]))
    return operand in (0, 1)


def _only_leaves(node: Node) -> bool:
    """Inductor keeps a plain copy of an input that is a result of the graph."""
    return node.target is torch.clone and all(user.op == "output" for user in node.users)
