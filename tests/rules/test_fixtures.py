"""Checks every folder of tests/fixtures. docs/writing-a-rule.md describes the files."""

import ast
import os
import re
import sys
import textwrap
from pathlib import Path

import pytest
import transpile.rules
from support.programs import compare, load, run

import transpile
from transpile.engine.registry import load_rules, rule_named

FIXTURES = Path(__file__).parents[1] / "fixtures"
BEFORE = sorted(FIXTURES.glob("*/*before.py"))
REFUSED = sorted(FIXTURES.glob("*/*refused.py"))
RULES = {rule.name: rule for rule in load_rules()}


def label(case):
    if isinstance(case, Path):
        return f"{case.parent.name}/{case.stem}"
    return getattr(case, "name", None)


def rewrite(path, source=None):
    """An opt-in is on in its own folder. So are explanations, there and in the opt-ins' folders.

    A last resort would take what the other rules refuse, so it is off for their near misses.
    """
    rule = rule_named(path.parent.name)
    explanations = [name for name, other in RULES.items() if other.only_explains]
    resorts = [name for name, other in RULES.items() if other.last_resort and other is not rule]
    ignore = [] if rule.cost or rule.only_explains or rule.last_resort else explanations
    return transpile.rewrite(
        source or path.read_text(),
        plain=path.name.startswith("plain"),
        line_length=100,
        ignore=ignore + resorts * path.name.endswith("refused.py"),
        enable=[rule.name] if rule.cost else [],
    )


def after(path):
    return path.with_name(path.name.replace("before", "after"))


def module_of(path):
    return load(f"fixture_{path.parent.name}_{path.stem}", compile(path.read_text(), path, "exec"))


def test_every_rule_has_a_fixture_folder():
    for rule in load_rules():
        for name in ["refused.py"] + ["before.py", "after.py"] * (not rule.only_explains):
            assert (FIXTURES / rule.name / name).exists()


def test_every_rule_has_advice():
    """Any rule can refuse, if only under `--plain` or for the layout of a function."""
    assert [name for name, rule in RULES.items() if not rule.advice] == []


@pytest.mark.parametrize("path", BEFORE, ids=label)
def test_text(path):
    result = rewrite(path)
    if os.environ.get("UPDATE_FIXTURES"):
        after(path).write_text(result.code)
    assert result.code == after(path).read_text()
    assert [finding for finding in result.findings if not finding.fixed] == []
    assert path.parent.name in {finding.rule for finding in result.findings}
    assert sorted(re.findall("#.*", result.code)) == sorted(re.findall("#.*", path.read_text()))
    assert rewrite(path, result.code).findings == ()
    assert ("transpile" in result.code) == ("_rt." in result.code)
    assert not (path.name.startswith("plain") and "_rt." in result.code)


@pytest.mark.parametrize(
    "path, name",
    [(path, program.__name__) for path in BEFORE for program in module_of(path).CALLS],
    ids=label,
)
def test_behaviour(path, name):
    old, new = module_of(path), module_of(after(path))
    original, calls = getattr(old, name), old.CALLS[getattr(old, name)]
    at_its_cost = old.when_compiled if rule_named(path.parent.name).cost else dict
    compiled = compare(
        original,
        getattr(new, name),
        calls,
        places=False,
        when_compiled=at_its_cost,
        zeros_for_none=path.parent.name == "dense-experts",
    )
    assert (compiled.refusals, compiled.breaks, compiled.most_graphs_in_a_call) == ([], 0, 1)
    breaks = (run(original, calls, backend).breaks for backend in ("eager", "aot_eager"))
    assert any(breaks), "the original has no break to repair"


@pytest.mark.parametrize("path", REFUSED, ids=label)
def test_refused(path):
    source = path.read_text()
    result = rewrite(path)
    assert result.code == source
    lines = enumerate(source.splitlines(), start=1)
    expected = {n + 1: line.partition("# refused: ")[2] for n, line in lines if "# refused" in line}
    assert expected
    assert {finding.line: finding.message for finding in result.findings} == expected


@pytest.mark.parametrize(
    "path, name",
    [
        (path, program.__name__)
        for path in REFUSED
        if rule_named(path.parent.name).only_explains
        for program in module_of(path).CALLS
    ],
    ids=label,
)
def test_only_real_breaks_are_explained(path, name):
    module = module_of(path)
    program = getattr(module, name)
    (node,) = (n for n in ast.parse(path.read_text()).body if getattr(n, "name", "") == name)
    is_explained = "# refused" in ast.get_source_segment(path.read_text(), node)
    assert bool(run(program, module.CALLS[program], "eager").breaks) == is_explained


@pytest.mark.parametrize("rule", [r for r in RULES.values() if r.only_explains], ids=label)
def test_documented_break(rule):
    example = re.search(r"Not repaired:\n\n((?:    .*\n+)+)", rule.doc)[1]
    head = "import torch\n\n\ndef forward(self, x: torch.Tensor):\n"
    (finding,) = transpile.rewrite(head + example).findings
    assert (finding.rule, finding.fixed, bool(finding.advice)) == (rule.name, False, True)


@pytest.mark.parametrize("rule", [r for r in RULES.values() if not r.only_explains], ids=label)
def test_documented_example(rule):
    before, expected = re.findall(r"(?:Before|After):\n\n((?:    .*\n?)+)", rule.doc)
    head = "import torch\n\n\ndef example(self, x: torch.Tensor):\n"
    tail = "" if "return" in before else "    return y, z\n"
    enable = [rule.name] if rule.cost else []
    code = transpile.rewrite(head + before + tail, line_length=100, enable=enable).code
    assert textwrap.indent(textwrap.dedent(expected), "    ").rstrip() in code


VARIABLE = """\
import torch
from support.programs import BOTH_SIGNS_TRACKED
from torch.autograd import Variable


def wraps(x: torch.Tensor):
    return x * {}


CALLS = {{wraps: BOTH_SIGNS_TRACKED}}
"""


@pytest.fixture
def rules_folder(tmp_path, monkeypatch):
    """A folder whose modules count as part of rules/."""
    monkeypatch.setattr(transpile.rules, "__path__", [*transpile.rules.__path__, str(tmp_path)])
    load_rules.cache_clear()
    yield tmp_path
    load_rules.cache_clear()
    sys.modules.pop("transpile.rules.variable", None)


def test_one_module_and_one_folder_add_the_rule_from_the_manual(rules_folder):
    manual = (FIXTURES.parents[1] / "docs/writing-a-rule.md").read_text()
    (rules_folder / "variable.py").write_text(re.search(r"(?s)```python\n(.*?)```", manual)[1])
    (folder := rules_folder / "fixtures/variable").mkdir(parents=True)
    (folder / "before.py").write_text(VARIABLE.format("Variable(x + 1)"))
    (folder / "after.py").write_text(VARIABLE.format("(x + 1).detach()"))
    refused = (
        "(\n        # refused: it is given options\n        Variable(x, requires_grad=True)\n    )"
    )
    (folder / "refused.py").write_text(VARIABLE.format(refused))

    test_documented_example(rule_named("variable"))
    test_text(folder / "before.py")
    test_behaviour(folder / "before.py", "wraps")
    test_refused(folder / "refused.py")
