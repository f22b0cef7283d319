"""Rewrites the text of a whole module."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from dataclasses import replace

from transpile.analysis.facts import functions_in
from transpile.analysis.module import ModuleFacts
from transpile.analysis.observing import marked
from transpile.analysis.places import whole_statements
from transpile.analysis.torchscript import may_script, scripted_names
from transpile.engine import runtime_import
from transpile.engine.focus import Focus
from transpile.engine.survey import Survey
from transpile.engine.text import Text, parse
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
    text = Text(source.removeprefix(BOM))
    try:
        tree = parse_module(text.source)
        new, findings = _rewrite(tree, text, rules, plain, line_length, keep, observed)
    except RecursionError:
        raise RewriteError("the code is nested too deeply") from None
    if new is not text:
        parse_module(new.source)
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
    if "\0" in source:
        before = re.split(r"\r\n|\r|\n", source.partition("\0")[0])
        raise RewriteError("the source holds a null byte", len(before), len(before[-1]) + 1)
    try:
        return parse(source)
    except SyntaxError as error:
        raise RewriteError(error.msg, error.lineno or 1, error.offset or 1) from None
    except (ValueError, MemoryError) as error:  # lone surrogates, a full parser stack
        raise RewriteError(str(error) or "the code is nested too deeply") from None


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
    # Imported here so that `install` can check names against the registry without libcst.
    from transpile.engine.function import rewrite_function

    if not observed and "torch" not in text.source:
        return text, []
    existing = runtime_import.existing_import(tree)
    new = runtime_import.unused_name(text.source), runtime_import.torch_import_line(tree)
    module = ModuleFacts(tree, *(existing or new))
    if not observed and "torch" not in module.imports.roots:
        return text, []
    scripted = scripted_names(tree) if may_script(text.source) else ()
    survey = Survey(module, rules, plain, [*keep, *scripted])
    functions, focus = list(functions_in(tree.body)), Focus()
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
        edits.append(runtime_import.add_import(tree.body, tree.body, text, module.runtime_name))
    return text.edited(edits) if edits else text, findings
