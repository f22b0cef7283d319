"""Checks that gradient masks keep the arm that is not taken out of every gradient."""

from __future__ import annotations

from torch.fx import Node

from transpile.graph.editing.editor import Editor
from transpile.graph.passes.conditions import Truth, operands_of, truth_of


def is_sealed(editor: Editor, start: Node, truth: Truth) -> bool:
    """Whether all else that the arm after `start` reads gets no gradient unless `truth` holds.

    The arm is about to get the other arm's values, and may make NaN of them.
    """
    arm, stack = {start}, [start]
    while stack:
        node = stack.pop()
        for user in node.users:
            arms = _arms_on(editor, user, truth)
            is_end = arms is not None and arms[1] is not node
            if user not in arm and not is_end:
                arm.add(user)
                stack.append(user)
    seen = set(arm)
    stack = [source for node in arm - {start} for source in node.all_input_nodes]
    while stack:
        node = stack.pop()
        if node in seen or not editor.memory.has_gradient(node):
            continue
        if node.op != "call_function":
            return False
        seen.add(node)
        arms = _arms_on(editor, node, truth)
        stack += arms[1:] if arms else node.all_input_nodes
    return True


def _arms_on(editor: Editor, node: Node, truth: Truth) -> tuple[Node, Node] | None:
    """For a `where` on `truth`'s test: what it gives where `truth` holds, and where not."""
    operands = operands_of(node)
    if operands is None or (own := truth_of(editor, operands[0])).test is not truth.test:
        return None
    return (operands[1], operands[2]) if own == truth else (operands[2], operands[1])
