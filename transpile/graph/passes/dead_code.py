"""Dead code elimination."""

from __future__ import annotations

from transpile.graph.editing.editor import Editor


def remove_dead_code(editor: Editor) -> int:
    return sum(editor.discard(node) for node in list(editor.graph.nodes) if not node.users)
