"""Checks every folder of tests/fixtures. docs/writing-a-rule.md describes the files."""

import os
import re
import textwrap
from pathlib import Path

import pytest
from programs import compare, load, run

import transpile
from transpile.engine.registry import load_rules

FIXTURES = Path(__file__).parent / "fixtures"
BEFORE = sorted(FIXTURES.glob("*/*before.py"))
REFUSED = sorted(FIXTURES.glob("*/*refused.py"))


def label(path):
    return f"{path.parent.name}/{path.stem}" if isinstance(path, Path) else None


def rewrite(path, source=None):
    plain = path.name.startswith("plain")
    return transpile.rewrite(source or path.read_text(), plain=plain, line_length=100)


def after(path):
    return path.with_name(path.name.replace("before", "after"))


def module_of(path):
    return load(f"fixture_{path.parent.name}_{path.stem}", compile(path.read_text(), path, "exec"))


def test_every_rule_has_a_fixture_folder():
    for rule in load_rules():
        for name in ("before.py", "after.py", "refused.py"):
            assert (FIXTURES / rule.name / name).exists()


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
    assert ("transpile" in result.code) != path.name.startswith("plain")


@pytest.mark.parametrize(
    "path, name",
    [(path, program.__name__) for path in BEFORE for program in module_of(path).CALLS],
    ids=label,
)
def test_behaviour(path, name):
    old, new = module_of(path), module_of(after(path))
    original, calls = getattr(old, name), old.CALLS[getattr(old, name)]
    compiled = compare(original, getattr(new, name), calls, places=False)
    assert (compiled.refusals, compiled.breaks, compiled.most_graphs_in_a_call) == ([], 0, 1)
    assert run(original, calls, "eager").breaks, "the original has no break to repair"


@pytest.mark.parametrize("path", REFUSED, ids=label)
def test_refused(path):
    source = path.read_text()
    result = rewrite(path)
    assert result.code == source
    lines = enumerate(source.splitlines(), start=1)
    expected = {n + 1: line.partition("# refused: ")[2] for n, line in lines if "# refused" in line}
    assert expected
    assert {finding.line: finding.message for finding in result.findings} == expected


@pytest.mark.parametrize("rule", load_rules(), ids=lambda rule: rule.name)
def test_documented_example(rule):
    before, expected = re.findall(r"(?:Before|After):\n\n((?:    .*\n?)+)", rule.doc)
    head = "import torch\n\n\ndef example(self, x: torch.Tensor):\n"
    tail = "" if "return" in before else "    return y, z\n"
    code = transpile.rewrite(head + before + tail, line_length=100).code
    assert textwrap.indent(textwrap.dedent(expected), "    ").rstrip() in code
