"""The passes that a new pipeline has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transpile.graph.editing.editor import Editor
from transpile.graph.passes import algebra, constants, dead_code, duplicates, no_ops, sinking
from transpile.graph.passes.definition import Pass

_Step = Callable[[Editor], int]


def _built_in(name: str, priority: int, run: _Step, applies: _Step | None = None) -> Pass:
    steps: tuple[Any, Any] = run, applies  # They use more of the editor than is public.
    return Pass(name, steps[0], priority=priority, applies=steps[1], version="built-in")


def _may_add_constants(editor: Editor) -> bool:
    return editor.goal.may_add_constants


DEFAULTS = (
    _built_in("fold-constants", 200, constants.fold_constants, _may_add_constants),
    _built_in("drop-no-ops", 190, no_ops.drop_no_ops),
    _built_in("algebra", 180, algebra.simplify),
    _built_in("merge-duplicates", 150, duplicates.merge_duplicates),
    _built_in("sink-selects", 145, sinking.sink_selects, sinking.has_branch),
    _built_in("reduce-strength", 140, algebra.reduce_strength),
    _built_in("remove-dead-code", 50, dead_code.remove_dead_code),
)
