import libcst
import pytest
from libcst.codemod import CodemodContext, SkipFile
from support.projects import STEP, python, write

import transpile
from transpile.libcst_command import FixCommand
from transpile.settings import SettingsError

REFUSED = "import torch\n\n\ndef forward(x: torch.Tensor):\n    return x.bernoulli().nonzero()\n"


def test_the_tool_writes_what_fix_does(tmp_path):
    write(tmp_path, {"src/model.py": STEP, "src/sizes.py": REFUSED})
    command = ["codemod", "-x", "transpile.libcst_command.FixCommand", "--no-format", "-j", "1"]
    done = python("-m", "libcst.tool", *command, "src", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "src/model.py").read_text() == transpile.rewrite(STEP).code != STEP
    assert (tmp_path / "src/sizes.py").read_text() == REFUSED
    assert "data-size refused: " in done.stderr


def transformed(folder, settings, source=STEP, **options):
    write(folder, {"pyproject.toml": f"[tool.transpile]\n{settings}"})
    context = CodemodContext(filename=str(folder / "model.py"))
    tree = libcst.parse_module(source.encode("latin-1"))
    tree = FixCommand(context, **options).transform_module(tree)
    return tree.bytes, context.warnings


@pytest.mark.parametrize(
    "settings, options, expected",
    [
        ("ignore = ['branch']", {}, STEP),
        ("keep = ['step']", {}, STEP),
        ("scriptable = true", {}, STEP),
        ("line-length = 40", {}, "_rt.where(\n"),
        ("vendored-in = 'app'", {}, "from app import _transpile_runtime as _rt\n"),
        ("plain = true", {}, "torch.where("),
        ("plain = true", {"plain": False}, "_rt.where("),
    ],
)
def test_settings_apply(tmp_path, settings, options, expected):
    assert expected in transformed(tmp_path, settings, **options)[0].decode()


def test_loops_are_marked_for_ruff(tmp_path):
    source = "import torch\ndef step(x):\n    return [-p if p.sum() > 0 else p for p in x]\n"
    assert b"# ruff: disable[B023]" in transformed(tmp_path, "[tool.ruff]", source)[0]


def test_an_unknown_rule_is_named_with_its_file(tmp_path):
    with pytest.raises(SettingsError, match="pyproject.toml: unknown rule 'brunch'.*'branch'"):
        transformed(tmp_path, "ignore = ['brunch']")


def test_a_plain_repair_names_its_assumptions(tmp_path):
    (finding,) = transpile.rewrite(STEP, plain=True).findings
    assert transformed(tmp_path, "", plain=True)[1] == [f"5:5 branch {finding.message}"]


def test_an_excluded_file_is_skipped(tmp_path):
    with pytest.raises(SkipFile):
        transformed(tmp_path, "exclude = ['model.py']")


def test_encoding_and_newlines_stay(tmp_path):
    source = ("# coding: latin-1\n# café\n" + STEP).replace("\n", "\r\n")
    expected = transpile.rewrite(source).code.encode("latin-1")
    assert transformed(tmp_path, "", source)[0] == expected
