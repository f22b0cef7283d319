"""Simplifies a `torch.where` with equal arms, a known condition or another inside it."""

from __future__ import annotations

from torch.fx import Node

from transpile.graph._private import fakes
from transpile.graph.editing import layouts
from transpile.graph.editing.editor import Editor
from transpile.graph.editing.splats import uniform_value
from transpile.graph.passes.conditions import WHERE, assuming, operands_of, truth_of


def simplify_selects(editor: Editor) -> int:
    return sum(simplify_select(editor, select) for select in editor.calls(WHERE))


def simplify_select(editor: Editor, select: Node) -> bool:
    if (operands := operands_of(select)) is None:
        return False
    condition, truth = operands[0], truth_of(editor, operands[0])
    then = assuming(editor, operands[1], truth)
    otherwise = assuming(editor, operands[2], truth.opposite)
    if (known := uniform_value(editor, truth.test)) is not None:
        then = otherwise = then if bool(known) == truth.value else otherwise
    is_whole = layouts.has_same_type(fakes.value_of(then), fakes.value_of(select))
    if then is otherwise and is_whole and editor.replace_or_copy(select, then):
        return True
    if layouts.is_alike(fakes.value_of(truth.test), fakes.value_of(condition)):
        condition = truth.test
        then, otherwise = (then, otherwise) if truth.value else (otherwise, then)
    if known is not None or (condition, then, otherwise) == operands:
        return False
    return editor.replace(select, editor.add(select, WHERE, condition, then, otherwise))
