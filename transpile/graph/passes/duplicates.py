"""Common subexpression elimination."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Node

from transpile.graph._private import fakes
from transpile.graph._private.schemas import arguments_of
from transpile.graph.editing import purity
from transpile.graph.editing.editor import Editor
from transpile.graph.passes import costs


def merge_duplicates(editor: Editor) -> int:
    first: dict[Hashable, Node] = {}
    count = writes = 0
    for node in list(editor.graph.nodes):
        writes += bool(purity.written_by(node))
        is_check = node.target in purity.ASSERTIONS or node.target is purity.METADATA_CHECK
        is_held = node.op == "get_attr" and isinstance(fakes.value_of(node), torch.Tensor)
        is_left = fakes.is_erased(node) or node in editor.protected
        if is_left or not (is_check or is_held or purity.is_pure(node)):
            continue
        may_change = any(map(editor.memory.is_written, node.all_input_nodes))
        key = key_of(node), writes if may_change else None
        earlier = first.get(key)
        if earlier is None or fakes.is_erased(earlier) or not (is_check or earlier.users):
            first[key] = node
        elif is_check:
            count += editor.erase_check(node)
        elif editor.can_replace(node, earlier) or costs.flops(node):
            count += editor.replace_or_copy(node, earlier)
    return count


def key_of(node: Node, operand: Callable[[Node], Hashable] = lambda node: node) -> Hashable:
    """Equal for calls that do the same to operands that `operand` takes for the same."""
    arguments = arguments_of(node) or {"args": node.args, **node.kwargs}
    return node.target, _key(arguments, operand), purity.placement(node)


def _key(value: Any, operand: Callable[[Node], Hashable]) -> object:
    """Python's own equality takes 1 for 1.0 and True, and 0.0 for -0.0."""
    if isinstance(value, Node):
        return operand(value)
    if isinstance(value, list | tuple):
        return tuple(_key(item, operand) for item in value)
    if isinstance(value, dict):
        return tuple((name, _key(value[name], operand)) for name in sorted(value))
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    plain = int | str | torch.dtype | torch.device | torch.layout | torch.memory_format | None
    return type(value), value if isinstance(value, plain) else id(value)
