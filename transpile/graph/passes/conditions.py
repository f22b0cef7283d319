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


def arms_on(editor: Editor, node: Node, truth: Truth) -> tuple[Node, Node] | None:
    """For a `where` on `truth`'s test: what it gives where `truth` holds, and where not."""
    operands = operands_of(node)
    if operands is None or (own := truth_of(editor, operands[0])).test is not truth.test:
        return None
    return (operands[1], operands[2]) if own == truth else (operands[2], operands[1])


def assuming(editor: Editor, node: Node, truth: Truth) -> Node:
    """What `node` is where `truth` holds. This sees through the runtime's gradient masks."""
    while arms := arms_on(editor, node, truth):
        is_written = any(map(editor.memory.is_written, (node, *node.all_input_nodes)))
        if is_written or not layouts.is_alike(fakes.value_of(arms[0]), fakes.value_of(node)):
            break
        node = arms[0]
    return node
