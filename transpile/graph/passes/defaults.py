"""The passes that a new pipeline has."""

from __future__ import annotations

import functools

from transpile.graph.editing.editor import Editor
from transpile.graph.passes import algebra, constants, dead_code, duplicates, no_ops, sinking
from transpile.graph.passes.definition import Pass

_built_in = functools.partial(Pass, version="built-in")


def _may_add_constants(editor: Editor) -> bool:
    return editor.goal.may_add_constants


DEFAULTS = (
    _built_in("fold-constants", constants.fold_constants, priority=200, applies=_may_add_constants),
    _built_in("drop-no-ops", no_ops.drop_no_ops, priority=190),
    _built_in("algebra", algebra.simplify, priority=180),
    _built_in("merge-duplicates", duplicates.merge_duplicates, priority=150),
    _built_in("sink-selects", sinking.sink_selects, priority=145, applies=sinking.has_branch),
    _built_in("reduce-strength", algebra.reduce_strength, priority=140),
    _built_in("remove-dead-code", dead_code.remove_dead_code, priority=50),
)
