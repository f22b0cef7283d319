"""Writes docs/rule-reference.md from the built-in rules: `python scripts/rule_reference.py`."""

from __future__ import annotations

import importlib
import pkgutil
import re
import textwrap
from pathlib import Path

from transpile.engine.registry import load_rules
from transpile.rule import Rule

PAGE = Path(__file__).resolve().parents[1] / "docs" / "rule-reference.md"
_EXAMPLE = re.compile(r"(?<=:\n\n)(?:    .*\n|\n(?=\n*    ))+")
_OPENING = "<!-- not run: tests/rules/test_fixtures.py checks it against the rule -->\n```python\n"
_INTRODUCTION = """\
# Rule reference

<!-- Written by scripts/rule_reference.py. Edit the rules, and run it again. -->

`transpile rules NAME` shows the same text. A name is what goes into `ignore`, `--enable` and
`# transpile: ignore[name]`. [Rules](rules.md) says which sites are left alone or refused.
"""


def page(rules: list[Rule]) -> str:
    rows = (
        f"| [{rule.name}](#{rule.name}) | {_kind(rule)} | {_cell(rule.summary)} |" for rule in rules
    )
    table = "\n".join(["| Rule | Kind | Summary |", "|---|---|---|", *rows])
    return "\n\n".join([_INTRODUCTION.rstrip(), table, *map(_section, rules)]) + "\n"


def built_in() -> list[Rule]:
    """Leaves out the rules that other installed packages add."""
    package = importlib.import_module("transpile.rules")
    names = (module.name for module in pkgutil.iter_modules(package.__path__))
    modules = (importlib.import_module(f"{package.__name__}.{name}") for name in names)
    own = {module.RULE.name for module in modules if hasattr(module, "RULE")}
    return [rule for rule in load_rules() if rule.name in own]


def _kind(rule: Rule) -> str:
    kind = "Explains" if rule.only_explains else "Opt-in" if rule.cost else "Repairs"
    return f"{kind}, also with `--plain`" if rule.plain_replacement else kind


def _cell(text: str) -> str:
    return text.replace("|", r"\|")


def _section(rule: Rule) -> str:
    doc = _EXAMPLE.sub(lambda code: f"{_OPENING}{textwrap.dedent(code[0])}```\n", rule.doc + "\n")
    notes = []
    if rule.cost:
        notes.append(f"**Off unless you pass `--enable {rule.name}`.** Cost: {rule.cost}.")
    if rule.advice:
        notes.append(f"**By hand, where a site is not repaired:** {rule.advice}.")
    return "\n\n".join([f"## {rule.name}", doc.strip(), *notes])


if __name__ == "__main__":
    PAGE.write_text(page(built_in()), encoding="utf-8")
