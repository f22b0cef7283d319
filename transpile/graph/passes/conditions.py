"""Normalises the condition of a `torch.where`, through negations, copies and views."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from transpile.graph._private import fakes
from transpile.graph.editing import layouts
from transpile.graph.editing.aliasing import RESHAPES
from transpile.graph.editing.editor import Editor

aten = torch.ops.aten

WHERE = aten.where.self
_NEGATIONS = {aten.logical_not.default, aten.bitwise_not.default}
_COMPARISONS = {aten.ne.Scalar: True, aten.eq.Scalar: False}
_COPIES = {aten.alias.default, aten.clone.default, aten.detach.default}


class Truth(NamedTuple):
    """That the boolean tensor `test` is `value`."""

    test: Node
    value: bool

    @property
    def opposite(self) -> Truth:
        return Truth(self.test, not self.value)


def truth_of(editor: Editor, condition: Node) -> Truth:
    """Its test has the shape of `condition`, unless both have one element."""
    truth = Truth(condition, True)
    while True:
        node = truth.test
        inner = node.args[0] if node.op == "call_function" and node.args else None
        if not isinstance(inner, Node) or not _is_boolean(inner) or not _is_boolean(node):
            return truth
        if editor.memory.is_written(inner) or editor.memory.is_written(node):
            return truth
        if node.target in _COMPARISONS and node.args[1] == 0:
            truth = Truth(inner, truth.value == _COMPARISONS[node.target])
        elif node.target in _NEGATIONS:
            truth = Truth(inner, not truth.value)
        elif node.target in _COPIES or (node.target in RESHAPES and is_single(inner)):
            truth = Truth(inner, truth.value)
        else:
            return truth


def _is_boolean(node: Node) -> bool:
    return getattr(fakes.value_of(node), "dtype", None) == torch.bool


def is_single(node: Node) -> bool:
    return layouts.has_one_element(fakes.value_of(node))


def operands_of(select: Node) -> tuple[Node, Node, Node] | None:
    """The condition and the arms, if it is a `where`."""
    args: Any = select.args
    is_select = select.target is WHERE and len(args) == 3
    return args if is_select and all(isinstance(arg, Node) for arg in args) else None


def assuming(editor: Editor, node: Node, truth: Truth) -> Node:
    """What `node` is where `truth` holds. This sees through the runtime's gradient masks."""
    while (operands := operands_of(node)) and not any(map(editor.memory.is_written, operands)):
        own = truth_of(editor, operands[0])
        arm = operands[1] if own == truth else operands[2]
        if own.test is not truth.test or editor.memory.is_written(node):
            break
        if not layouts.is_alike(fakes.value_of(arm), fakes.value_of(node)):
            break
        node = arm
    return node
