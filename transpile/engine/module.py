"""Rewrites the text of a whole module."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from dataclasses import replace

from transpile.analysis.facts import functions_in
from transpile.analysis.observing import marked
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.source_lines import whole_statements
from transpile.analysis.python.syntax import Function
from transpile.analysis.python.text import Edit, Text, parse
from transpile.analysis.torchscript.compiled_code import may_script, scripted_names
from transpile.engine import limits, runtime_import
from transpile.engine.focus import Focus
from transpile.engine.function import rewrite_function
from transpile.engine.loop_breaks import STRANDED, is_stranded
from transpile.engine.matcher import Survey
from transpile.engine.nodes import by_type
from transpile.engine.rounds import Outcome
from transpile.engine.screen import Screen
from transpile.findings import Finding, Result, RewriteError
from transpile.observations import Observation
from transpile.rule import Reason, Rule

BOM = "\ufeff"


def rewrite_module(
    source: str,
    rules: list[Rule],
    plain: bool,
    line_length: int | None,
    keep: Collection[str],
    observed: Collection[Observation] | None = None,
) -> Result:
    """Repairs every site or, given `observed`, only those that broke and those that they need."""
    try:
        tree = parse_module(source.removeprefix(BOM))
    except limits.PastLimit:
        if observed or "torch" in source:
            raise
        return Result(source, (), lambda: parse_module(source))  # It has nothing to repair anyway.
    if not observed and "torch" not in source:
        return Result(source, (), lambda: tree)
    text = Text(source.removeprefix(BOM))
    try:
        new, findings = _rewrite(tree, text, rules, plain, line_length, keep, observed)
    except RecursionError:
        raise limits.too_deep() from None
    code = BOM * source.startswith(BOM) + new.source
    return Result(code, tuple(sorted(with_notes(f, rules) for f in findings)), lambda: tree)


def with_notes(finding: Finding, rules: list[Rule]) -> Finding:
    """Adds the cost to a repair, and the advice to a site that stays."""
    rule = next(rule for rule in rules if rule.name == finding.rule)
    message = finding.message
    if finding.fixed:
        return replace(finding, message=f"{message} (cost: {rule.cost})") if rule.cost else finding
    advice = message.advice if isinstance(message, Reason) else ""
    return replace(finding, message=str(message), advice=advice or rule.advice)


def parse_module(source: str) -> ast.Module:
    limits.check_size(source)
    if "\0" in source:
        before = re.split(r"\r\n|\r|\n", source.partition("\0")[0])
        raise RewriteError("the source holds a null byte", len(before), len(before[-1]) + 1)
    try:
        return parse(source)
    except SyntaxError as error:
        from transpile.engine.newer_syntax import python_needed  # loads libcst

        place = error.lineno or 1, error.offset or 1
        if error.msg.startswith(("too many nested", "too many levels")):
            raise limits.too_deep(place[0]) from None
        if needed := python_needed(source):
            raise limits.PastLimit(needed, *place) from None
        raise RewriteError(error.msg, *place) from None
    except (RecursionError, MemoryError):  # the parser's own stack is full
        raise limits.too_deep() from None
    except ValueError as error:  # lone surrogates
        raise RewriteError(str(error)) from None


def _rewrite(
    tree: ast.Module,
    text: Text,
    rules: list[Rule],
    plain: bool,
    line_length: int | None,
    keep: Collection[str],
    observed: Collection[Observation] | None,
) -> tuple[Text, list[Finding]]:
    """Returns the new text, and changes `tree` to match it."""
    existing = runtime_import.existing_import(tree)
    new = runtime_import.unused_name(text.source), runtime_import.torch_import_line(tree)
    module = ModuleFacts(tree, *(existing or new))
    if not observed and "torch" not in module.imports.roots:
        return text, []
    scripted = scripted_names(tree) if may_script(text.source) else ()
    functions, focus, screen = list(functions_in(tree.body)), Focus(), None
    if observed is None and Screen.suits(rules, text.source):
        screen = Screen(module, {function.name for _, function, _ in functions})
    survey = Survey(module, rules, plain, [*keep, *scripted], screen)
    functions = [found for found in functions if _is_candidate(*found, survey, observed)]
    if observed is not None:
        lines = [seen.line for seen in observed]
        broken = (whole_statements(function, lines) for _, function, _ in functions)
        focus = Focus(broken=frozenset[int]().union(*broken))
    seen = {f: marked(f, owner, module, observed or (), plain) for _, f, owner in functions}
    while True:
        outcomes = {
            function: rewrite_function(
                seen[function], name, owner, text, survey, line_length, focus
            )
            for name, function, owner in functions
        }
        for _, function, _ in functions if observed is None else ():
            outcome = outcomes[function]
            if not outcome.edit or _has_opt_in(outcome, rules):
                continue
            if is_stranded(function, outcome.findings, text):
                outcomes[function] = outcome.withdrawn(STRANDED)
        findings = [finding for outcome in outcomes.values() for finding in outcome.findings]
        repaired = frozenset(finding.line for finding in findings if finding.fixed)
        if observed is None or repaired <= focus.repaired:
            break
        # A caller may test the number that a repaired function returns.
        focus = replace(focus, repaired=repaired | focus.repaired)
    edits, needs_import = [], False
    for function, outcome in outcomes.items():
        if outcome.edit:
            function.body = outcome.body
            edits.append(outcome.edit)
            is_user = runtime_import.is_used(module.runtime_name, outcome.edit.text)
            needs_import |= is_user and module.has_runtime_at(function.lineno)
    if needs_import and not existing:
        edits.append(_checked_import(tree, text, module.runtime_name))
    return text.edited(edits) if edits else text, findings


def _has_opt_in(outcome: Outcome, rules: list[Rule]) -> bool:
    """Whoever turns such a rule on wants to see it applied."""
    opt_in = {rule.name for rule in rules if rule.cost}
    return any(finding.fixed and finding.rule in opt_in for finding in outcome.findings)


def _is_candidate(
    name: str,
    function: Function,
    owner: ast.ClassDef | None,
    survey: Survey,
    observed: Collection[Observation] | None,
) -> bool:
    """Raises RewriteError if it is, and is past the limits."""
    if not survey.looks_at(function, name, owner, has_run=observed is not None):
        return False
    nodes, depth = by_type(function)
    if survey.screen and not survey.screen.may_have_sites(nodes, owner):
        return False
    limits.check_nesting(function, name, nodes, depth)
    return True


def _checked_import(tree: ast.Module, text: Text, name: str) -> Edit:
    """Each function was checked as it was rewritten, so only the head is parsed again."""
    edit = runtime_import.add_import(tree.body, tree.body, text, name)
    after = next(node for node in tree.body if text.end(node) > edit.end)
    head = text.source[: edit.start] + edit.text
    parse_module(head + text.source[edit.end : text.end(after)])
    return edit
