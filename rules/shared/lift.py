"""What the rules that write `lift` have in common."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from transpile.analysis.constructs.uses import End, Use
from transpile.analysis.python.lift_calls import is_lifted
from transpile.analysis.python.syntax import walk
from transpile.rule import Reason, Site

from .conditions import NOT_LIFTED
from .messages import is_in_message


def is_pending(site: Site[Any]) -> bool:
    """Whether the operation runs inside a graph, and is not lifted yet."""
    facts = site.facts
    return facts.handles_tensors and not (is_lifted(facts.scope, site.node) or is_in_message(site))


def first_bad_use(what: str, uses: Sequence[Use], advice: Mapping[End, str]) -> Reason | None:
    """`advice` holds the ends that a graph cannot follow, each with what to do about it."""
    for end, text in advice.items():
        if any(use.end is end for use in uses):
            return Reason(f"{what} {end.value}", text)
    return None


def tests_can_be_repaired(site: Site[Any], what: str, uses: Sequence[Use]) -> str | None:
    """To carry a number as far as an `if` that is not repaired would only move the break there."""
    for test in (use.node for use in uses if use.end is End.TESTED):
        if test in site.facts.scope.parents and (reason := _refusal(site.at(test))):
            return Reason(
                f"{what} decides a branch that is not repaired: {reason}",
                getattr(reason, "advice", ""),
            )
    return None


def _refusal(site: Site[Any]) -> str | None:
    """Only a branch with nothing to repair inside it can be judged ahead of its round."""
    inside = [node for node in walk(site.node) if node is not site.node]
    if not isinstance(site.node, ast.If | ast.IfExp | ast.Assert) or any(
        isinstance(node, ast.Break | ast.Continue)
        or (isinstance(node, ast.If) and site.depends_on_tensor(node.test))
        for node in inside
    ):
        return None
    return site.branch_refusal(but=NOT_LIFTED)
