"""Path conditions: under which conditions a node's value is used.

A value that only reaches the first arm of a `where` on `c` matters only if `c` holds. Otherwise it
may be anything, provided that nothing on the way can fail on it.
"""

from __future__ import annotations

from torch.fx import Node

from transpile.graph._private.schemas import aten_name
from transpile.graph.editing import purity
from transpile.graph.editing.editor import Editor
from transpile.graph.passes.conditions import Truth, is_single, operands_of, truth_of

Conditions = tuple[Truth, ...]
"""All of them hold wherever the value matters. The innermost branch comes first."""

_DEEPEST = 8


def relevance(editor: Editor) -> dict[Node, Conditions]:
    """Leaves out the nodes that always matter."""
    found: dict[Node, Conditions] = {}
    for node in reversed(editor.graph.nodes):
        if node.op != "call_function" or node in editor.protected:
            continue
        common: Conditions | None = None
        for user in node.users:
            if aten_name(user) == "sym_size":
                continue
            own = _through(editor, node, user, found.get(user, ()))
            common = own if common is None else shared(common, own)
            if not common:
                break
        if common and purity.is_total(node) and not editor.memory.is_written(node):
            found[node] = common
    return found


def shared(first: Conditions, second: Conditions) -> Conditions:
    return first if first is second else tuple(truth for truth in first if truth in second)


def _through(editor: Editor, node: Node, user: Node, beyond: Conditions) -> Conditions:
    operands = operands_of(user)
    if operands is None or operands.count(node) > 1 or node is operands[0]:
        return beyond
    if not is_single(operands[0]) or editor.memory.is_written(operands[0]):
        return beyond
    truth = truth_of(editor, operands[0])
    truth = truth if node is operands[1] else truth.opposite
    return beyond if truth in beyond else (truth, *beyond)[:_DEEPEST]
