"""Constant folding."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from transpile.graph._private import fakes
from transpile.graph._private.schemas import schema_of
from transpile.graph.editing import purity
from transpile.graph.editing.aliasing import viewed_by
from transpile.graph.editing.editor import Editor
from transpile.runtime._private import device_asserts

aten = torch.ops.aten

MOST_BYTES = 2**20
"""A larger value is kept only if it is no larger than an operand, as a transposed weight is."""


def fold_constants(editor: Editor) -> int:
    values: dict[Node, Any] = {}
    for node in editor.graph.nodes:
        if node.op != "call_function":
            if (tensor := editor.constant(node)) is not None:
                values[node] = tensor
        elif can_fold(editor, node, values.__contains__):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                with fakes.really(), device_asserts.raised_on_cpu((args, kwargs)):
                    values[node] = node.target(*args, **kwargs)
            except Exception:  # The graph raises that when it runs.
                continue
    # Backwards, so that what only a folded value needed has gone by the time it is reached.
    calls = [node for node in reversed(values) if node.op == "call_function"]
    return sum(_fold(editor, node, values[node]) for node in calls if not fakes.is_erased(node))


def can_fold(editor: Editor, node: Node, is_constant: Callable[[Node], bool]) -> bool:
    if not all(map(is_constant, node.all_input_nodes)) or not purity.is_pure(node):
        return False
    value, schema = fakes.value_of(node), schema_of(node.target)
    tensors = fakes.tensors_in(value)
    if not (schema or node.target is operator.getitem) or editor.memory.is_written(node):
        return False
    if not tensors or any(t.layout != torch.strided or t.is_meta for t in tensors):
        return False
    operands = [fakes.value_of(source) for source in node.all_input_nodes]
    return fakes.is_static([value, operands]) and _bytes(value) <= max(
        [MOST_BYTES, *map(_bytes, operands)]
    )


def _bytes(value: object) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in fakes.tensors_in(value))


def _fold(editor: Editor, node: Node, value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or not node.users:
        return False
    escapes = editor.memory.escapes(node)
    is_copy = node.target in (aten.clone.default, aten.lift_fresh_copy.default)
    if escapes and (is_copy or not node.all_input_nodes or viewed_by(node)):
        return False  # Each call must give new memory, and this is the cheapest way.
    with fakes.really():
        if not aten.is_non_overlapping_and_dense(value):
            return False
        if value.storage_offset() or not editor.goal.are_inputs_fixed:
            value = value.clone()  # A saved program holds whole storages.
    constant = editor.add_constant(node, value.detach() if value.requires_grad else value)
    return editor.replace_or_copy(node, constant) if escapes else editor.replace(node, constant)
