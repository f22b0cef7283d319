"""A rewrite adds no report of a closure in a loop, and no comment that ruff finds unused."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import cli as cli
from support.projects import write

LOOP = """\
import torch


def step(x: torch.Tensor, layers):
    # pylint: disable-next=all
    for layer in layers:
        for _ in range(2):
            x = layer(x) if x.sum() > 0 else torch.relu(x)
    return x
"""
HEAD = "import torch\n\n\ndef step(x: torch.Tensor, y: torch.Tensor):\n"
EACH = "[p if p.sum() > 0 else torch.relu(p) for p in x]"
DEFAULTS = {"ruff.toml": ""}


def ruff(code):
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", "--output-format=concise", "."]
    return subprocess.run(command, capture_output=True, text=True).stdout.count(code)


def fixed(cli, files):
    write(Path(), files)
    assert cli("fix")[0] == 0
    text = Path("lib/net.py").read_bytes()
    assert b"_rt." in text
    assert cli("check")[0] == 0
    return text.decode()


@pytest.mark.parametrize(
    "files, is_on",
    [
        (DEFAULTS, True),
        ({"pyproject.toml": "[tool.ruff]\nline-length = 99"}, True),
        ({"lib/.ruff.toml": "lint.select = ['B']", "ruff.toml": "lint.select = ['E']"}, True),
        ({"ruff.toml": "[lint]\nselect = ['E']\nextend-select = ['B02']"}, True),
        ({"ruff.toml": "[lint]\nselect = ['B023']\nignore = ['B']"}, True),
        ({"ruff.toml": "extend = 'base.toml'", "base.toml": "lint.select = ['ALL']"}, True),
        ({"ruff.toml": "[lint.per-file-ignores]\n'tests/*' = ['B']"}, True),
        ({"ruff.toml": "select = ['E', 'F']"}, False),
        ({"ruff.toml": "[lint.per-file-ignores]\n'./{src,lib}/*.py' = ['B']"}, False),
        ({"lib/net.py": f"# ruff: noqa: B023\n{LOOP}"} | DEFAULTS, False),
        ({"ruff.toml": "[lint]\nselect = ['B']\nignore = ['B023']"}, False),
        ({"ruff.toml": "extend = 'base.toml'", "base.toml": "lint.ignore = ['B']"}, False),
        ({"ruff.toml": "[lint.per-file-ignores]\n'lib/**/*.py' = ['B']"}, False),
        ({"ruff.toml": "[lint.per-file-ignores]\n'!tests/*' = ['B023']"}, False),
    ],
)
def test_comments_appear_where_ruff_would_report(cli, files, is_on):
    text = fixed(cli, {"lib/net.py": LOOP} | files)
    assert text.count("able[B023]") == 2 * is_on
    assert (ruff("B023"), ruff("RUF10")) == (0, 0)
    Path("lib/net.py").write_text(re.sub("# ruff: (dis|en)able", "#", text))
    assert bool(ruff("B023")) == is_on


@pytest.mark.parametrize(
    "files",
    [{}, {"pyproject.toml": "[tool.black]"}, {"ruff.toml": "extend = 'ruff.toml'\nselect = []"}],
)
def test_a_project_without_that_rule_gets_no_comment(cli, files):
    assert "ruff" not in fixed(cli, {"lib/net.py": LOOP} | files)


@pytest.mark.parametrize(
    "body, pairs",
    [
        ("    return [p if p.sum() > 0 else torch.relu(p) for p in x]", 1),
        ("    for p in x:\n        if p.sum() > 0:\n            y = y + 1\n            y = y * p\n"
         "    return torch.relu(y)", 1),
        ("    for p in x:\n        if p.sum() > 0:\n            y = y + 1\n            y = y * 2\n"
         "    return torch.relu(y)", 0),
        ("    for p in x:\n        p.add_(y if y.sum() > 0 else torch.relu(y))", 0),
        (f"    with use({EACH}):\n        return x", 1),
        (f"    if x is None:\n        return y\n    elif use({EACH}):\n        return x", 1),
        (f"    try:\n        use(x)\n    except KeyError:\n        return {EACH}", 1),
        ("    return x if y.sum() > 0 else torch.relu(x)", 0),
    ],
)  # fmt: skip
def test_no_comment_is_unused(cli, body, pairs):
    text = fixed(cli, {"lib/net.py": f"{HEAD}{body}\n"} | DEFAULTS)
    assert (ruff("B023"), ruff("RUF10")) == (0, 0)
    assert text.count("# ruff: disable") == text.count("# ruff: enable") == pairs


def test_the_comments_keep_the_form_of_the_file(cli):
    source = "\ufeff" + LOOP.replace("    ", "\t").replace("\n", "\r\n")
    text = fixed(cli, {"lib/net.py": source.encode()} | DEFAULTS)
    assert text.startswith("\ufeffimport") and text.count("\n") == text.count("\r\n")
    assert "once)\r\n\t# pylint: disable-next=all\r\n\tfor layer" in text
    assert text.endswith("\r\n\t# ruff: enable[B023]\r\n\treturn x\r\n")


def test_comments_of_other_blocks_stay_with_them(cli):
    source = LOOP.replace("    # py", "    if x.dim():\n        x = -x\n        # a\n    # py")
    source = source.replace("    return", "        # b\n    return")
    text = fixed(cli, {"lib/net.py": source} | DEFAULTS)
    assert "        # a\n    # ruff: disable" in text
    assert "        # b\n    # ruff: enable" in text


def test_an_open_range_ends_with_its_block(cli):
    source = LOOP.replace("def ", "def other():\n    # ruff: disable[B023]\n    pass\ndef ")
    fixed(cli, {"lib/net.py": source} | DEFAULTS)
    assert ruff("B023 ") == 0


def test_a_later_repair_adds_no_second_pair(cli):
    text = fixed(cli, {"lib/net.py": LOOP} | DEFAULTS)
    edited = text.replace("    return x", "    return x if x.max() > 1 else -x")
    assert fixed(cli, {"lib/net.py": edited}).count("# ruff:") == 2
