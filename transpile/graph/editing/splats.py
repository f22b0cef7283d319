"""Splat constants: operands that hold one number throughout."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from transpile.graph._private import fakes
from transpile.graph._private.schemas import arguments_of, aten_name
from transpile.graph.editing.editor import Editor

Number = bool | int | float

_FILLS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
}
_FILLS_FROM = {
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    "scalar_tensor": "s",
}
_KEEP_VALUES = {"alias", "clone", "detach", "expand", "lift_fresh_copy", "unsqueeze"}
_MOST_STEPS = 4
_MOST_ELEMENTS_READ = 2**16


def uniform_value(editor: Editor, operand: Any) -> Number | None:
    """The number as the operand holds it, so rounded to a tensor's dtype."""
    for _ in range(_MOST_STEPS):
        if not isinstance(operand, Node):
            return operand if isinstance(operand, bool | int | float) else None
        if operand.op != "call_function":
            return _held_by(editor.constant(operand))
        if editor.memory.is_written(operand):
            return None
        if aten_name(operand) not in _KEEP_VALUES:
            return _filled_by(operand, aten_name(operand))
        operand = operand.args[0]
    return None


def _filled_by(node: Node, name: str) -> Number | None:
    fill = arguments_of(node)[_FILLS_FROM[name]] if name in _FILLS_FROM else _FILLS.get(name)
    if not isinstance(fill, bool | int | float):
        return None
    with fakes.really():
        return _held_by(torch.full((), fill, dtype=fakes.value_of(node).dtype, device="cpu"))


def _held_by(tensor: torch.Tensor | None) -> Number | None:
    if tensor is None or tensor.layout != torch.strided or tensor.is_complex():
        return None
    if not 0 < tensor.numel() <= _MOST_ELEMENTS_READ:
        return None
    with fakes.really():
        flat = tensor.flatten().clone(memory_format=torch.contiguous_format)
        patterns = flat.view(torch.uint8).view(len(flat), -1)  # -0.0 is not 0.0
        return flat[0].item() if (patterns == patterns[0]).all() else None
