"""A short run of the fuzzer. sweep.py makes a long one."""

from pathlib import Path

import pytest

import transpile
from reformatted.check import fault_in, unscreened
from reformatted.layouts import with_accent
from transpile.engine.registry import select_rules

FIXTURES = Path(__file__).parents[1] / "fixtures"
RULES = {rule.name for rule in select_rules((), ())}


def fixtures(pattern):
    return [
        pytest.param(path, id=f"{path.parent.name}/{path.stem}")
        for path in sorted(FIXTURES.glob(f"*/{pattern}"))
        if path.parent.name in RULES
    ]


@pytest.mark.parametrize("path", fixtures("*before.py"))
def test_any_layout_gets_the_same_repairs(path):
    source, plain = with_accent(path.read_text()), path.name.startswith("plain")
    expected = transpile.rewrite(source, plain=plain)
    assert fault_in(source, expected, f"0-{path.parent.name}-{path.stem}", plain=plain) is None


@pytest.mark.parametrize("path", fixtures("refused.py"))
def test_the_screen_hides_no_finding(path):
    """If this fails, a rule's `calls` or `screen` is narrower than its pattern."""
    assert transpile.rewrite(path.read_text()) == unscreened(path.read_text())
