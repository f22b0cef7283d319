"""Rewrites the text of a whole module."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from dataclasses import replace

from transpile.analysis.evidence import Evidence, Measured
from transpile.analysis.facts import functions_in
from transpile.analysis.observing import marked
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.source_lines import whole_statements
from transpile.analysis.python.text import Edit, Text, parse
from transpile.analysis.torchscript.compiled_code import may_script, scripted_names
from transpile.engine import limits, runtime_import
from transpile.engine.focus import Focus
from transpile.engine.function import rewrite_function
from transpile.engine.loop_breaks import SKIPPED_FRAME, is_in_skipped_frame
from transpile.engine.matcher import Matcher
from transpile.findings import Finding, Result, RewriteError
from transpile.rule import Reason, Rule

BOM = "\ufeff"


def rewrite_module(
    source: str,
    rules: list[Rule],
    plain: bool,
    line_length: int | None,
    keep: Collection[str],
    evidence: Evidence,
) -> Result:
    """Repairs every site or, after a run, only those that broke and those that they need."""
    has_work = evidence.observations or "torch" in source
    try:
        tree = parse_module(source.removeprefix(BOM))
    except limits.PastLimit:
        if has_work:
            raise
        return Result(source, (), lambda: parse_module(source))  # It has nothing to repair anyway.
    if not has_work:
        return Result(source, (), lambda: tree)
    text = Text(source.removeprefix(BOM))
    try:
        new, findings = _rewrite(tree, text, rules, plain, line_length, keep, evidence)
    except RecursionError:
        raise limits.too_deep() from None
    code = BOM * source.startswith(BOM) + new.source
    return Result(code, tuple(sorted(with_notes(f, rules) for f in findings)), lambda: tree)


def with_notes(finding: Finding, rules: list[Rule]) -> Finding:
    """Adds the cost to a repair, and the advice to a site that is not repaired."""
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
    evidence: Evidence,
) -> tuple[Text, list[Finding]]:
    """Returns the new text, and changes `tree` to match it."""
    observed, existing = evidence.observations, runtime_import.existing_import(tree)
    new = runtime_import.unused_name(text.source), runtime_import.torch_import_line(tree)
    module = ModuleFacts(tree, *(existing or new))
    if not observed and "torch" not in module.imports.roots:
        return text, []
    scripted = scripted_names(tree) if may_script(text.source) else ()
    matcher, focus = Matcher(module, rules, plain, [*keep, *scripted], evidence), Focus()
    functions = [(n, f, c) for n, f, c in functions_in(tree.body) if matcher.looks_at(f, n, c)]
    if isinstance(evidence, Measured):
        lines = [seen.line for seen in observed]
        broken = (whole_statements(function, lines) for _, function, _ in functions)
        focus = Focus(broken=frozenset[int]().union(*broken))
    seen = {f: marked(f, owner, module, observed, plain) for _, f, owner in functions}
    while True:
        outcomes = {
            function: rewrite_function(
                seen[function], name, owner, text, matcher, line_length, focus
            )
            for name, function, owner in functions
        }
        for function, outcome in outcomes.items():
            if outcome.edit and evidence.guess(
                is_in_skipped_frame, function, outcome.findings, text, rules
            ):
                outcomes[function] = outcome.withdrawn(SKIPPED_FRAME)
        findings = [finding for outcome in outcomes.values() for finding in outcome.findings]
        repaired = frozenset(finding.line for finding in findings if finding.fixed)
        if focus.broken is None or repaired <= focus.repaired:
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


def _checked_import(tree: ast.Module, text: Text, name: str) -> Edit:
    """Each function was checked as it was rewritten, so only the head is parsed again."""
    edit = runtime_import.add_import(tree.body, tree.body, text, name)
    after = next(node for node in tree.body if text.end(node) > edit.end)
    head = text.source[: edit.start] + edit.text
    parse_module(head + text.source[edit.end : text.end(after)])
    return edit
