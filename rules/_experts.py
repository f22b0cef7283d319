"""What the repair of an expert loop and its explanation have in common."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.constructs.experts import ExpertLoop
from transpile.analysis.python.lift_calls import unlifted
from transpile.rule import Site

BY_HAND = "use a grouped matrix product, or run every expert on all rows and weight the results"


def subject_of(site: Site[Any], selection: ast.Call | ast.Subscript) -> ast.expr:
    """What `lift` wraps, or would: the `x` of `x[m]` and `x.nonzero()`, or `torch.where`."""
    if isinstance(selection, ast.Subscript):
        return selection.value
    callee = selection.func
    return (
        callee.value if isinstance(callee, ast.Attribute) and not site.resolve(callee) else callee
    )


def sparse_selections(site: Site[Any], loop: ExpertLoop) -> list[ast.expr]:
    """The selections that are not yet marked as dense."""

    def is_dense(subject: ast.expr) -> bool:
        is_lifted = unlifted(site._facts.scope, subject) is not subject
        return is_lifted and isinstance(subject, ast.Call) and bool(subject.keywords)

    return [node for node in loop.selections if not is_dense(subject_of(site, node))]
