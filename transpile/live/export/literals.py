"""Replaces the constant tensors inside a branch or a loop with operators that build them.

torch can neither save nor decompose a program that has one there. Any `torch.tensor([...])` makes
one, and so does `x[0] = 1`.
"""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from transpile.live.export.graph_editing import Inserter
from transpile.runtime._private import exports

_aten = torch.ops.aten


def spell_out(program: ExportedProgram) -> None:
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule) and module is not program.graph_module:
            for copy in module.graph.find_nodes(
                op="call_function", target=_aten.lift_fresh_copy.default
            ):
                _replace(program.graph_module, module, copy)
            module.recompile()


def _replace(root: GraphModule, module: GraphModule, copy: Node) -> None:
    (source,) = copy.all_input_nodes
    literal = getattr(module, str(source.target)) if source.op == "get_attr" else None
    if not isinstance(literal, torch.Tensor) or exports.is_fake(literal):
        return

    add = Inserter(root, copy)
    like = {"dtype": literal.dtype, "device": literal.device}
    items = [add(_aten.full.default, [1], item, **like) for item in literal.flatten().tolist()]
    row = add(_aten.cat.default, items) if items else add(_aten.full.default, [0], 0, **like)
    shaped = add(_aten.view.default, row, list(literal.shape))
    copy.replace_all_uses_with(add(_aten.clone.default, shaped))  # `detach_` takes no view
    module.graph.erase_node(copy)
    if not source.users:
        module.graph.erase_node(source)
    if all(node.target != source.target for node in module.graph.find_nodes(op="get_attr")):
        delattr(module, str(source.target))
