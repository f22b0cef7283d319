"""Propagates fake tensors again after a pass that has changed nodes directly."""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

from transpile.graph._private import fakes
from transpile.graph.editing import layouts
from transpile.graph.editing.editor import Editor

Calls = dict[Node, tuple[object, object, object]]


def calls_in(editor: Editor) -> Calls:
    return {node: (node.target, node.args, node.kwargs) for node in editor.graph.nodes}


def refresh(editor: Editor, before: Calls) -> None:
    retyped: set[Node] = set()
    for node, call in calls_in(editor).items():
        is_same = node in before and all(map(operator.is_, call, before[node]))
        if is_same and retyped.isdisjoint(node.all_input_nodes):
            continue
        if node.op == "get_attr" and "val" not in node.meta:
            held = operator.attrgetter(str(node.target))(editor.module)
            if isinstance(held, torch.Tensor):
                fakes.describe(node, editor.mode.from_tensor(held, static_shapes=True))
        elif node.op == "call_function" and _can_be_inferred(node):
            value = fakes.infer(editor.mode, node.target, node.args, node.kwargs)  # type: ignore[arg-type]
            if not layouts.is_alike(value, fakes.value_of(node)):
                retyped.add(node)
                fakes.describe(node, value)


def _can_be_inferred(node: Node) -> bool:
    """A size that depends on data would get a new symbol, and a subgraph has no fake value."""
    has_operands = all("val" in source.meta for source in node.all_input_nodes)
    return has_operands and not node.meta.get("unbacked_bindings")
