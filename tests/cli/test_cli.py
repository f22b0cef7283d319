import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import cli as cli
from support.projects import STEP, python, rewritten, write

import transpile
from transpile import progress
from transpile.engine.module import rewrite_module

HERE = Path()
STAYS = """\
import torch


def search(fc, z):
    x, y = fc(z)
    classes = torch.bincount(x)
    return x.nonzero(), y.nonzero(), classes
"""
LOGS = "import torch\n\n\ndef forward(x):\n    print(x)\n    assert x.min() > 0\n"


def test_check_then_fix_then_check(cli):
    write(HERE, {"pkg/model.py": STEP, "pkg/other.py": "x = 1\n"})
    status, out, err = cli("check")
    assert (status, err) == (1, "")
    assert re.fullmatch(r"pkg/model.py:5:5 branch .+\nCan fix 1 site in 1 of 2 files.\n", out)
    assert Path("pkg/model.py").read_text() == STEP

    untouched = Path("pkg/other.py").stat()
    status, out, err = cli("fix")
    assert (status, err) == (0, "")
    assert out.endswith("Fixed 1 site in 1 of 2 files.\n")
    assert Path("pkg/model.py").read_text() == transpile.rewrite(STEP).code != STEP
    assert Path("pkg/other.py").stat().st_ino == untouched.st_ino

    assert cli("check") == (0, "Nothing to fix in 2 files.\n", "")


def test_check_says_what_stays_and_gives_each_piece_of_advice_once(cli):
    write(HERE, {"model.py": STAYS})
    status, out, err = cli("check")
    expected = [
        "model.py:6:15 data-size refused: .*`bincount`.*",
        "    by hand: .*index_add.*",
        "model.py:7:12 data-size refused: .*`nonzero`.*",
        "    by hand: .*nonzero_static.*",
        "model.py:7:25 data-size refused: .*`nonzero`.*",
        "Nothing to fix in 1 file; 3 sites refused.",
    ]
    assert (status, err) == (0, "")
    assert re.fullmatch("\n".join(expected) + "\n", out)
    assert cli("check", "--plain") == cli("fix", "--show-refused") == (0, out, "")


@pytest.mark.parametrize("arguments", [["fix"], ["check", "--no-show-refused"]])
def test_otherwise_what_stays_is_only_counted(cli, arguments):
    write(HERE, {"model.py": STAYS})
    summary = "Nothing to fix in 1 file; 3 sites refused (--show-refused says why).\n"
    assert cli(*arguments) == (0, summary, "")


def test_enable_as_a_flag_adds_to_the_setting(cli):
    def opt_ins(*flags):
        return set(re.findall(r" (\S+) [^\n]*\(cost: ", cli("check", *flags)[1]))

    write(HERE, {"model.py": LOGS})
    assert opt_ins() == set()
    assert opt_ins("--enable", "drop-log") == {"drop-log"}
    write(HERE, {"pyproject.toml": "[tool.transpile]\nenable = ['device-assert']"})
    assert opt_ins() == {"device-assert"}
    assert opt_ins("--enable", "drop-log,dense-experts") == {"device-assert", "drop-log"}


@pytest.mark.parametrize("command", ["check", "fix", "run"])
def test_a_wrong_name_after_enable(cli, command, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    write(HERE, {"model.py": LOGS})
    complaint = "transpile: 'drop' is not an opt-in rule; did you mean 'drop-log'?\n"
    assert cli(command, "--enable", "drop", "model.py") == (2, "", complaint)


@pytest.mark.parametrize("source", [STEP, STEP.rstrip(), STEP.replace("\n", "\r\n")])
def test_the_diff_applies(cli, source):
    write(HERE, {"my model.py": source.encode()})
    status, diff, err = cli("fix", "--diff")
    assert (status, rewritten(HERE)) == (0, set())
    assert "my model.py:5:5 branch" in err
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "apply", "-p0", "--whitespace=nowarn"], input=diff.encode(), check=True)
    assert Path("my model.py").read_bytes().decode() == transpile.rewrite(source).code


def test_standard_input(cli):
    status, out, err = cli("fix", "-", stdin=STEP.encode())
    assert (status, out) == (0, transpile.rewrite(STEP).code)
    assert err.startswith("<stdin>:5:5 branch")
    assert cli("check", "-", stdin=STEP.encode())[0] == 1
    assert cli("fix", "-", stdin=b"x = 1\n")[:2] == (0, "x = 1\n")


def test_bad_standard_input_is_echoed_so_that_an_editor_loses_nothing(cli):
    assert cli("fix", "-", stdin=b"import torch\ndef (\n")[:2] == (2, "import torch\ndef (\n")


@pytest.mark.parametrize(
    ("header", "encoding", "newline"),
    [
        ("# café\n", "utf-8-sig", "\n"),
        ("# coding: latin-1\n# café\n", "latin-1", "\n"),
        ("# café\n", "utf-8", "\r\n"),
        ("# coding: cp1252\n# café\n", "cp1252", "\r"),
    ],
)
def test_files_keep_their_form(cli, header, encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    write(HERE, {"model.py": saved(header + STEP)})
    assert cli("fix")[0] == 0
    assert Path("model.py").read_bytes() == saved(transpile.rewrite(header + STEP).code)


def test_an_encoding_that_would_alter_other_bytes_is_refused(cli):
    data = b"# coding: cp932\n# \x87\x90\n" + STEP.encode()
    write(HERE, {"model.py": data})
    status, _, err = cli("fix")
    assert (status, Path("model.py").read_bytes()) == (2, data)
    assert "convert to UTF-8" in err


def test_each_bad_file_gets_one_line_and_the_rest_go_on(cli):
    bad = {
        "a.py": b"x = 1\ndef broken(:\n",
        "b.py": b"\n\n# \xff\n",
        "c.py": STEP.encode(),
        "d.ipynb": b"import torch",
    }
    write(HERE, {**bad, "z.py": STEP})
    Path("c.py").chmod(0o444)
    status, out, err = cli("fix", *bad, "missing.py", "z.py")
    assert status == 2
    expected = [
        r"a.py:2:12 error .*syntax.*",
        r"b.py:3:3 error cannot decode as utf-8.*",
        r"c.py error cannot write: the file is read-only",
        r"d.ipynb:1:1 error not a notebook: .*",
        r"missing.py error cannot read: No such file or directory",
    ]
    assert re.fullmatch("\n".join(expected) + "\n", err)
    assert out.endswith("Fixed 1 site in 1 of 1 file; 5 files failed.\n")
    assert {name: Path(name).read_bytes() for name in bad} == bad
    assert rewritten(HERE) == {"z.py"}


def test_a_crash_on_one_file_spares_the_others(cli, monkeypatch):
    def rewrite(source, *arguments, **options):
        return 1 / 0 if "cursed" in source else rewrite_module(source, *arguments, **options)

    monkeypatch.setattr("transpile.engine.module.rewrite_module", rewrite)
    write(HERE, {"a.py": STEP + "cursed = 1\n", "b.py": STEP})
    status, _, err = cli("fix")
    assert (status, rewritten(HERE)) == (2, {"b.py"})
    assert re.fullmatch(r"a.py error internal error.*ZeroDivisionError.*\n", err)


def test_plain_as_a_flag_and_as_a_setting(cli):
    def is_plain(*flags):
        out = cli("fix", *flags, "-", stdin=STEP.encode())[1]
        return "torch.where(" in out and "transpile" not in out

    assert is_plain("--plain") and not is_plain()
    write(HERE, {"pyproject.toml": "[tool.transpile]\nplain = true"})
    assert is_plain() and not is_plain("--no-plain")


def test_each_file_follows_its_own_settings(cli):
    settings = {
        "excluded": "exclude = ['model.py']",
        "ignored": "ignore = ['branch']",
        "kept": "keep = ['st*']",
        "narrow": "line-length = 40",
        "wide": "line-length = 120",
    }
    for name, line in settings.items():
        write(HERE / name, {"pyproject.toml": f"[tool.transpile]\n{line}", "model.py": STEP})
    status, out, _ = cli("fix")
    assert (status, rewritten(HERE)) == (0, {"narrow/model.py", "wide/model.py"})
    assert "1 file excluded" in out
    assert max(map(len, Path("narrow/model.py").read_text().splitlines())) <= 40
    assert max(map(len, Path("wide/model.py").read_text().splitlines())) > 40


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("plian = true", "'plian'"),
        ("ignore = ['brnach']", "'brnach'.*did you mean 'branch'"),
        ("enable = ['droplog']", "'droplog'.*enable.*did you mean 'drop-log'"),
    ],
)
def test_bad_settings_stop_the_run_before_any_write(cli, line, complaint):
    write(HERE, {"a.py": STEP, "z/pyproject.toml": f"[tool.transpile]\n{line}", "z/b.py": STEP})
    status, out, err = cli("fix")
    assert (status, out, rewritten(HERE)) == (2, "", set())
    assert re.fullmatch(f"transpile: .*z/pyproject.toml: .*{complaint}.*\n", err)


def test_code_that_another_file_scripts_is_left_alone(cli):
    export = "import torch\nfrom scripted import step\ntorch.jit.script(step)\n"
    write(HERE, {"scripted.py": STEP, "free.py": STEP, "export.py": export})
    assert cli("fix")[0] == 0
    assert rewritten(HERE) == {"free.py"}


def test_colour_only_on_a_terminal(cli, monkeypatch):
    write(HERE, {"model.py": STEP})
    plain = cli("fix", "--diff")
    assert "\x1b" not in "".join(plain[1:])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "is_terminal", lambda stream: False)
    for coloured, expected in zip(cli("fix", "--diff")[1:], plain[1:], strict=True):
        assert coloured != re.sub(r"\x1b\[\d+m", "", coloured) == expected
    monkeypatch.setenv("NO_COLOR", "1")
    assert cli("fix", "--diff") == plain


def test_an_odd_file_name_stays_on_its_line(cli):
    write(HERE, {"é\n\x1b[2J.py": STEP})
    assert cli("check")[1].startswith("é\\n\\x1b[2J.py:5:5 ")


@pytest.mark.parametrize("arguments", [["fix", "-", "a.py"], ["fix", ""], ["run"], ["rules", "x"]])
def test_misuse(cli, arguments):
    write(HERE, {"a.py": STEP})
    status, out, err = cli(*arguments)
    assert (status, out, rewritten(HERE)) == (2, "", set())
    assert re.fullmatch("transpile: .+\n", err)


def test_rules(cli):
    names = {line.split()[0] for line in cli("rules")[1].splitlines()}
    assert names >= {"branch", "ternary", "early-return", "fused-call", "guard", "assert", "log"}
    status, out, _ = cli("rules", "branch")
    assert status == 0
    assert out.startswith("branch: ") and "else:" in out


def test_rules_marks_opt_ins_and_explanations(cli):
    marks = dict(line.split()[:2] for line in cli("rules")[1].splitlines())
    assert (marks["drop-log"], marks["data-size"]) == ("[opt-in]", "[explains]")
    assert not marks["branch"].startswith("[")
    assert "--enable drop-log. Cost: compiled, " in cli("rules", "drop-log")[1]
    assert "By hand" in cli("rules", "data-size")[1]


def test_a_broken_plug_in_is_named(tmp_path):
    files = {
        "site/broken-1.dist-info/METADATA": "Name: broken\nVersion: 1\n",
        "site/broken-1.dist-info/entry_points.txt": "[transpile.rules]\nx = broken_rules\n",
        "site/broken_rules.py": "1 / 0",
    }
    write(tmp_path, files)
    done = python("-m", "transpile", "check", cwd=tmp_path, PYTHONPATH="site")
    assert done.returncode == 2
    assert re.fullmatch("transpile: .*broken_rules.*\n", done.stderr)


def test_fix_imports_neither_torch_nor_the_code_it_reads(tmp_path):
    write(tmp_path, {"model.py": STEP})
    done = python("-X", "importtime", "-m", "transpile", "fix", cwd=tmp_path)
    assert (done.returncode, rewritten(tmp_path)) == (0, {"model.py"})
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "libcst" in imported and not imported & {"torch", "model"}


@pytest.mark.parametrize(("command", "complaint"), [("check", ""), ("fix", ".*stopped early.*\n")])
def test_a_closed_pipe_is_an_error_without_a_traceback(command, complaint):
    write(HERE, {"model.py": STEP})
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        arguments = [sys.executable, "-m", "transpile", command]
        done = subprocess.run(arguments, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert re.fullmatch(complaint, done.stderr)


def test_an_interrupt_is_reported(cli, monkeypatch):
    def rewrite(source, *arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("transpile.engine.module.rewrite_module", rewrite)
    write(HERE, {"model.py": STEP})
    status, _, err = cli("fix")
    assert status == 130 and "interrupted" in err


def test_scriptable_holds_for_standard_input(cli):
    write(HERE, {"pyproject.toml": "[tool.transpile]\nscriptable = true"})
    assert cli("fix", "-", stdin=STEP.encode())[:2] == (0, STEP)
    rejected = STEP.replace("(x, y)", "(x, y, **options)")
    assert cli("fix", "-", stdin=rejected.encode())[:2] == (0, transpile.rewrite(rejected).code)
