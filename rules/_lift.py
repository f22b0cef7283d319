"""What the rules that write `lift` have in common."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from transpile.analysis.constructs.messages import is_in_message
from transpile.analysis.constructs.uses import End, Use
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.lift_calls import is_lifted, subject_of
from transpile.analysis.python.syntax import indices_of, walk
from transpile.rule import Code, Fix, Reason, Site

from . import _calls, _tests, assertion, branch, early_return, fused_call, guard, ternary

BY_TRUTH = {End.IDENTIFIED: "test its truth, as in `if flag:` or `if not flag:`"}
_SELECTS_AND_GUARDS = (assertion, branch, early_return, fused_call, guard, ternary)


def pattern(is_break: Callable[[FunctionFacts, Any], bool]) -> Callable[[Site[Any]], bool]:
    """Matches the operations of `is_break` that run inside a graph, and are not lifted yet."""

    def matches(site: Site[Any]) -> bool:
        facts, operation = site._facts, operation_of(site)
        return (
            not isinstance(operation, ast.Name)
            and is_break(facts, operation)
            and (operation is not site.node or not _keeps_its_text(operation))
            and not is_lifted(facts.scope, operation)
            and facts.may_be_compiled
            and not is_in_message(operation, facts.scope, facts.kinds.chains)
        )

    return matches


def operation_of(site: Site[Any]) -> Any:
    """The site is the operation or, where that cannot be written again, its subject."""
    scope = site._facts.scope
    parent = scope.parents[site.node]
    is_subject = _keeps_its_text(parent) and subject_of(scope, parent) is site.node
    return parent if is_subject else site.node


def _keeps_its_text(operation: ast.AST) -> bool:
    """A target is no expression, and a lone generator shares the parentheses of its call."""
    if isinstance(operation, ast.Call):
        return len(operation.args) == 1 and isinstance(operation.args[0], ast.GeneratorExp)
    return isinstance(getattr(operation, "ctx", None), ast.Store)


def replacement(site: Site[Any]) -> Fix:
    operation = operation_of(site)
    subject = subject_of(site._facts.scope, operation)
    assert subject
    lifted = Code("{rt}.lift({subject})", rt=site.runtime, subject=subject)
    if operation is not site.node:
        return Fix(lifted)
    match operation:
        case ast.Subscript():
            indices = Code.join(", ", map(_index, indices_of(operation)))
            comma = "," if len(getattr(operation.slice, "elts", ())) == 1 else ""
            return Fix(Code("{of}[{indices}{comma}]", of=lifted, indices=indices, comma=comma))
        case ast.Compare(item, [operator]):
            word = "in" if isinstance(operator, ast.In) else "not in"
            return Fix(Code("{item} {word} {of}", item=item, word=word, of=lifted))
        case ast.Call(ast.Attribute(receiver, method)) if receiver is subject:
            lifted = Code("{of}.{method}", of=lifted, method=method)
    return Fix(_calls.call_with(operation, {operation.func: lifted}))


def _index(index: ast.expr) -> Code | ast.expr:
    if isinstance(index, ast.Starred):
        return Code("*{indices}", indices=index.value)
    if not isinstance(index, ast.Slice):
        return index
    bounds = [index.lower or "", index.upper or "", *filter(None, [index.step])]
    return Code.join(":", bounds)


def first_bad_use(what: str, uses: Sequence[Use], advice: Mapping[End, str]) -> Reason | None:
    """`advice` holds the ends that a graph cannot follow, each with what to do about it."""
    for end, text in advice.items():
        if any(use.end is end for use in uses):
            return Reason(f"{what} {end.value}", text)
    return None


def tests_can_be_repaired(site: Site[Any], what: str, uses: Sequence[Use]) -> str | None:
    """To carry a number as far as an `if` that stays would only move the break there."""
    for test in (use.node for use in uses if use.end is End.TESTED):
        if test in site._facts.scope.parents and (reason := _stays(replace(site, node=test))):
            return Reason(
                f"{what} decides a branch that stays: {reason}", getattr(reason, "advice", "")
            )
    return None


def _stays(site: Site[Any]) -> str | None:
    """Only a site with nothing to repair inside it can be judged before its turn."""
    inside = [node for node in walk(site.node) if node is not site.node]
    if any(isinstance(node, ast.Break | ast.Continue) for node in inside):
        return None
    if any(
        isinstance(node, ast.If) and _tests.depends_on_tensor(site, node.test) for node in inside
    ):
        return None
    reason = None
    for rule in (module.RULE for module in _SELECTS_AND_GUARDS):
        if isinstance(site.node, rule.node) and rule.pattern(site):
            reasons = filter(None, (condition(site) for condition in rule.conditions))
            reason = next((text for text in reasons if not _tests.waits_for_lift(text)), None)
            if reason is None:
                break
    return reason
