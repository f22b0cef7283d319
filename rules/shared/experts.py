"""Mixture-of-experts loops: what their repair and their explanation have in common."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.constructs import expert_iterations
from transpile.analysis.constructs.expert_iterations import Hits, Numbering
from transpile.analysis.constructs.experts import ExpertLoop, expert_loops
from transpile.analysis.python.lift_calls import unlifted
from transpile.rule import Code, Site

__all__ = ["ExpertLoop", "Hits"]

BY_HAND = "use a grouped matrix product, or run every expert on all rows and weight the results"


def loops(site: Site[Any]) -> list[ExpertLoop]:
    return expert_loops(site.facts)


def hits(site: Site[Any], loop: ExpertLoop) -> Hits | None:
    """The list of the experts that have rows, if the loop goes over one."""
    return expert_iterations.hits_of(loop, site.facts.scope)


def obstacle(site: Site[Any], loop: ExpertLoop) -> str | None:
    """Why the loop cannot have an iteration for every expert."""
    return expert_iterations.obstacle(loop, site.facts)


def renumbered(site: Site[Any], loop: ExpertLoop, hits: Hits) -> dict[ast.AST, Code]:
    """The uses of the expert's number that must change once it is a Python int."""
    changes = Numbering(loop, hits, site.facts).changes
    return {node: Code(template, e=number) for node, (template, number) in changes.items()}


def without_lift(site: Site[Any], subject: ast.expr) -> ast.expr:
    return unlifted(site.facts.scope, subject)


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
        is_lifted = without_lift(site, subject) is not subject
        return is_lifted and isinstance(subject, ast.Call) and bool(subject.keywords)

    return [node for node in loop.selections if not is_dense(subject_of(site, node))]
