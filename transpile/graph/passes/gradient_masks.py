"""Checks that gradient masks keep the arm that is not taken out of every gradient."""

from __future__ import annotations

from torch.fx import Node

from transpile.graph.editing.editor import Editor
from transpile.graph.passes.conditions import Truth, arms_on
from transpile.runtime._private.nodes import ancestors


def is_sealed(editor: Editor, start: Node, truth: Truth) -> bool:
    """Whether all else that the arm after `start` reads gets no gradient unless `truth` holds.

    The arm is about to get the other arm's values, and may make NaN of them.
    """

    def users_in_arm(node: Node) -> list[Node]:
        selects = {user: arms_on(editor, user, truth) for user in node.users}
        return [user for user, arms in selects.items() if arms is None or arms[1] is node]

    def unmasked(node: Node) -> list[Node]:
        arms = arms_on(editor, node, truth)
        return [arms[1]] if arms else node.all_input_nodes

    arm = ancestors([start], sources=users_in_arm)
    read = (source for node in arm - {start} for source in node.all_input_nodes)
    reached = ancestors(read, lambda n: n in arm or not editor.memory.has_gradient(n), unmasked)
    return all(node.op == "call_function" for node in reached)
