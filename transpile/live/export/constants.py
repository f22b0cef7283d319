"""Checks what export has taken for constants: all tensors but inputs, parameters and buffers."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from transpile.live.export import model_lines
from transpile.live.export.dropped_state import DATA, Dropped, DroppedState
from transpile.runtime._private import exports, nodes, recorded_nodes

_NOT_A_BUFFER = "which is not a buffer, so an exported program treats it as a constant"


def check(program: ExportedProgram) -> None:
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    constants = {
        placeholders[spec.arg.name]: str(spec.target)
        for spec in program.graph_signature.input_specs
        if spec.kind is InputKind.CONSTANT_TENSOR
    }
    lasting = {
        node: name
        for node, name in constants.items()
        if not _is_literal(node, program.graph_module)
    }
    found = {}
    for writer, target in _writes(program.graph_module):
        if recorded_nodes.sets_data(writer):
            found[DATA] = Dropped(DATA, model_lines.of_node(writer))
        for constant, name in lasting.items():
            if _memory(constant) & _memory(target):
                found[name] = Dropped(_spelled(name), model_lines.of_node(writer), _NOT_A_BUFFER)
    if found:
        raise DroppedState(list(found.values()))
    for constant, name in constants.items():
        if exports.is_fake(program.constants[name]):
            places = filter(None, map(model_lines.of_node, constant.users))
            where = ":".join(map(str, next(places, ("the model",))))
            raise RuntimeError(f"{where} uses a tensor or an array whose values export has lost")


def _is_literal(constant: Node, root: GraphModule) -> bool:
    """That of a `torch.tensor([...])` is copied on every call, also inside a subgraph."""
    inputs = (node for node in nodes.of_all_graphs(root) if node.op == "placeholder")
    users = [user for one in inputs if _memory(one) & _memory(constant) for user in one.users]
    readers = [user for user in users if not any(n.op == "get_attr" for n in user.all_input_nodes)]
    return all(user.target is torch.ops.aten.lift_fresh_copy.default for user in readers)


def _writes(module: GraphModule) -> Iterator[tuple[Node, Node]]:
    for inner in module.modules():
        for node in inner.graph.nodes if isinstance(inner, GraphModule) else ():
            yield from ((node, target) for target in recorded_nodes.written_by(node))


def _memory(node: Node) -> set[object]:
    return set(map(nodes.storage, nodes.tensors_in(recorded_nodes.held_by(node))))


def _spelled(name: str) -> str:
    is_made_up = name.rpartition(".")[2].startswith(("lifted_tensor", "G__", "L__"))
    return "a tensor in place" if is_made_up else f"`self.{name}` in place"
