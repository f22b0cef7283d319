"""From source to rewritten source. The codemod and both hooks come through `rewrite`."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from dataclasses import replace

from transpile.analysis.facts import functions_in
from transpile.analysis.module import ModuleFacts
from transpile.analysis.torchscript import may_script, scripted_names
from transpile.engine import runtime_import
from transpile.engine.registry import select_rules
from transpile.engine.survey import Survey
from transpile.engine.text import Text, parse
from transpile.findings import Finding, Result, RewriteError
from transpile.rule import Reason, Rule

__all__ = ["rewrite"]

_BOM = "\ufeff"


def rewrite(
    source: str,
    *,
    plain: bool = False,
    line_length: int | None = 88,
    ignore: Collection[str] = (),
    keep: Collection[str] = (),
    enable: Collection[str] = (),
) -> Result:
    """Repairs the graph breaks in the source of one module.

    Args:
        plain: Write bare torch operations, on assumptions that each finding names.
        line_length: The width for new statements. None leaves them as the rules wrote them.
        ignore: Names of rules to leave out.
        keep: Patterns for the qualified names of functions and classes to leave alone.
        enable: Names of opt-in rules to turn on. `ignore` overrides it.

    Raises:
        RewriteError: The source is not valid Python.
        ValueError: `ignore` or `enable` holds a wrong name.
    """
    rules = select_rules(ignore, enable)
    text = Text(source.removeprefix(_BOM))
    try:
        tree = _parse(text.source)
        new, findings = _rewrite_module(tree, text, rules, plain, line_length, keep)
    except RecursionError:
        raise RewriteError("the code is nested too deeply") from None
    if new is not text:
        _parse(new.source)
    code = _BOM * source.startswith(_BOM) + new.source
    return Result(code, tuple(sorted(_with_notes(f, rules) for f in findings)), lambda: tree)


def _with_notes(finding: Finding, rules: list[Rule]) -> Finding:
    """Adds the cost to a repair, and the advice to a site that stays."""
    rule = next(rule for rule in rules if rule.name == finding.rule)
    message = finding.message
    if finding.fixed:
        return replace(finding, message=f"{message} (cost: {rule.cost})") if rule.cost else finding
    advice = message.advice if isinstance(message, Reason) else ""
    return replace(finding, message=str(message), advice=advice or rule.advice)


def _parse(source: str) -> ast.Module:
    if "\0" in source:
        before = re.split(r"\r\n|\r|\n", source.partition("\0")[0])
        raise RewriteError("the source holds a null byte", len(before), len(before[-1]) + 1)
    try:
        return parse(source)
    except SyntaxError as error:
        raise RewriteError(error.msg, error.lineno or 1, error.offset or 1) from None
    except (ValueError, MemoryError) as error:  # lone surrogates, a full parser stack
        raise RewriteError(str(error) or "the code is nested too deeply") from None


def _rewrite_module(
    tree: ast.Module,
    text: Text,
    rules: list[Rule],
    plain: bool,
    line_length: int | None,
    keep: Collection[str],
) -> tuple[Text, list[Finding]]:
    """Returns the new text, and changes `tree` to match it."""
    # Imported here so that `install` can check names against the registry without libcst.
    from transpile.engine.function import rewrite_function

    if "torch" not in text.source:
        return text, []
    existing = runtime_import.existing_import(tree)
    new = runtime_import.unused_name(text.source), runtime_import.torch_import_line(tree)
    module = ModuleFacts(tree, *(existing or new))
    if "torch" not in module.imports.roots:
        return text, []
    scripted = scripted_names(tree) if may_script(text.source) else ()
    survey = Survey(module, rules, plain, [*keep, *scripted])
    outcomes = {
        function: rewrite_function(function, name, owner, text, survey, line_length)
        for name, function, owner in functions_in(tree.body)
    }
    edits, needs_import = [], False
    for function, outcome in outcomes.items():
        if outcome.edit:
            function.body = outcome.body
            edits.append(outcome.edit)
            is_user = runtime_import.is_used(module.runtime_name, outcome.edit.text)
            needs_import |= is_user and module.has_runtime_at(function.lineno)
    if needs_import and not existing:
        edits.append(runtime_import.add_import(tree.body, tree.body, text, module.runtime_name))
    findings = [finding for outcome in outcomes.values() for finding in outcome.findings]
    return text.edited(edits) if edits else text, findings
