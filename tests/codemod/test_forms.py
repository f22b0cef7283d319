"""Files as people save them get the same rewrite from `fix`, and keep their form."""

import ast
import subprocess
from pathlib import Path

import pytest
from support.commands import cli as cli
from support.projects import write

import transpile
from transpile.codemod.output.diff import unified_diff

OLD = '''\
"""Café."""
from __future__ import annotations
import torch


def step(µ, y):
    if µ.sum() > 0:  # naïve
        z = µ + y
        µ = z * 2
    else:
        z = µ * y
    return "é", z + µ
'''
NEW = '''\
"""Café."""
from __future__ import annotations
import torch
from transpile import runtime as _rt


def step(µ, y):
    # naïve
    def _then(µ):
        z = µ + y
        µ = z * 2
        return z, µ

    def _else(µ):
        z = µ * y
        return z, µ

    z, µ = _rt.where(µ.sum() > 0, _then, _else, µ)
    return "é", z + µ
'''
FORMS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"#!/usr/bin/env python\n# coding: latin-1\n{text}".encode("latin-1"),
    "cp1252, cr": lambda text: f"# coding: cp1252\n{text}".replace("\n", "\r").encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "crlf, then lf": lambda text: text.replace("\n", "\r\n", 2).encode(),
    "lf, then crlf": lambda text: text.replace("\n", "\r\n").replace("\r\n", "\n", 2).encode(),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "two spaces": lambda text: text.replace("    ", "  ").encode(),
    "form feeds": lambda text: text.replace("\ndef step", "\f\n\fdef step").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "line separator": lambda text: text.replace("naïve", "a\u2028b\x85c\x1cd").encode(),
}


@pytest.mark.parametrize("save", FORMS.values(), ids=FORMS)
def test_only_the_repair_changes_the_bytes(cli, save):
    path = Path("modèles 模型/réseau.py")
    write(Path(), {path: save(OLD)})
    status, out, _ = cli("fix")
    assert (status, path.read_bytes()) == (0, save(NEW))
    assert out.startswith(f"{path}:")


def body_after(body, head="import torch\n", **options):
    """Rewrites a function with this body, and gives the new body."""
    head += "def step(x):\n"
    result = transpile.rewrite(head + body, **options)
    assert result.findings and all(finding.fixed for finding in result.findings)
    return result.code.partition("def step(x):\n")[2]


@pytest.mark.parametrize(
    "old, new",
    [
        (
            " a = 1; y = x if x.sum() > 0 else -x ; return y;\n",
            " a = 1; y = _rt.where(x.sum() > 0, lambda: x, lambda: -x) ; return y;\n",
        ),
        (
            " if x.sum() > 0: y = x + 1\n else: y = x * 2\n return y\n",
            " y = _rt.where(x.sum() > 0, lambda: x + 1, lambda: x * 2)\n return y\n",
        ),
        (
            " if x.sum() \\\n  > 0:\n  y = x + \\\n  1\n else:\n  y = -x\n return \\\n y\n",
            " y = _rt.where(x.sum() > 0, lambda: x + 1, lambda: -x)\n return \\\n y\n",
        ),
        (
            " if x.sum() > 0:\n\f  y = x + 1\n else:\n\f  y = -x\n return y\n",
            " y = _rt.where(x.sum() > 0, lambda: x + 1, lambda: -x)\n return y\n",
        ),
    ],
    ids=["semicolons", "one-line if", "backslashes", "form feeds in an indent"],
)
def test_statements_that_share_or_span_lines(old, new):
    assert body_after(old) == new


@pytest.mark.parametrize(
    "cramped, roomy",
    [
        ("  if x.sum() > 9: x = x - 1; break\n", "  if x.sum() > 9:\n   x = x - 1\n   break\n"),
        (
            "  x = x + 1; x = x * 2\n  if x.sum() > 9: continue\n  x = -x; x = x + 3\n",
            "  x = x + 1\n  x = x * 2\n  if x.sum() > 9:\n   continue\n  x = -x\n  x = x + 3\n",
        ),
    ],
)
def test_a_shared_line_is_split_where_the_repair_needs_that(cramped, roomy):
    bodies = (body_after(f" for _ in range(3):\n{turn} return x\n") for turn in (cramped, roomy))
    assert len({ast.dump(ast.parse(f"def f():\n{body}")) for body in bodies}) == 1


@pytest.mark.parametrize(
    "head, is_formatted",
    [
        ("# fmt: off\nimport torch\n", False),
        ("import torch\n# fmt:off\nA = 1\n# fmt: on\n", True),
        ("import torch\nA = '''\n# fmt: off\n'''\n", True),
    ],
)
def test_fmt_off_holds_from_outside_the_function(head, is_formatted):
    body = "    return x + 1111111111  +  2222222222 if x.sum() > 0 else x * 3333333333\n"
    assert ("1  +  2" not in body_after(body, head, line_length=50)) == is_formatted


@pytest.mark.parametrize(
    "head, new",
    [
        ("import torch; a = 1\n", "import torch; {}; a = 1\n"),
        ("import torch; \\\na = 1\n", "import torch; {}; \\\na = 1\n"),
        ("import torch \\\n\n", "import torch; {} \\\n\n"),
        ("import torch  # a \\\n", "import torch  # a \\\n{}\n"),
        ("import torch\n@(\nstaticmethod)\n", "import torch\n{}\n@(\nstaticmethod)\n"),
    ],
)
def test_the_import_fits_the_line_before_it(head, new):
    code = transpile.rewrite(head + "def step(x):\n    return -x if x.sum() > 0 else x\n").code
    assert code.startswith(new.format("from transpile import runtime as _rt") + "def step")


def test_black_merges_no_comments():
    body = "    return x + pow(x.max()  # one\n        * 2, 2)  # two\n"
    lines = body_after(body).splitlines()
    assert [line.partition("#")[2] for line in lines if "#" in line] == [" one", " two"]


@pytest.mark.parametrize("inserted", [1, 30, 200])
@pytest.mark.parametrize("all_repeat", [False, True])
def test_a_diff_of_many_like_lines_applies_and_is_small(tmp_path, inserted, all_repeat):
    old = [b"line %d\n" % (n % 50 if all_repeat or n % 5 else n) for n in range(600)] + [b"last"]
    new = [b"first\n", *old[:100], *[b"new\n"] * inserted, *old[103:-1], b"end\n"]
    (tmp_path / "a.py").write_bytes(b"".join(old))
    patch = unified_diff(Path("a.py"), b"".join(old), b"".join(new), colour=False)
    subprocess.run(["git", "apply", "-p0"], input=patch, cwd=tmp_path, check=True)
    assert (tmp_path / "a.py").read_bytes() == b"".join(new)
    # difflib needs some rare lines to match on, which source has.
    assert all_repeat or patch.count(b"\n") < inserted + 40
