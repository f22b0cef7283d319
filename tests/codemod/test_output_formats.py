import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote_to_bytes

import pytest
from support.commands import cli as cli
from support.projects import STEP, rewritten, write

from transpile.codemod.notes import Note
from transpile.codemod.output.json_formats import as_sarif

HERE = Path()
PROJECT = {
    "pkg/bad.py": "import torch\ndef broken(:\n",
    "pkg/model.py": STEP,
    "pkg/stays.py": "import torch\n\n\ndef f(x):\n    é = x.bernoulli().nonzero()\n    return é\n",
}
NAMES = [
    b"a\x1b[2J\x07\r\n::error::b.py",
    b"::stop-commands::x.py",
    b" ::error ::y.py",
    b"##[error]z ##vso[task.complete].py",
    b'100%0A,line=9::"\\.py',
    "\u202e\x9b\u2028é.py".encode(),
    b"caf\xe9.py",
]


def test_json(cli):
    write(HERE, PROJECT)
    status, out, err = cli("check", "--output-format", "json")
    document = json.loads(out)
    assert (status, document["format"], document["version"]) == (2, "transpile-findings", 1)
    assert err.startswith("pkg/bad.py:2:12 error")
    fields = "status", "path", "cell", "line", "column", "rule"
    assert [tuple(map(finding.pop, fields)) for finding in document["findings"]] == [
        ("error", "pkg/bad.py", None, 2, 12, None),
        ("fixable", "pkg/model.py", None, 5, 5, "branch"),
        ("refused", "pkg/stays.py", None, 5, 9, "data-size"),
    ]
    assert all(finding.keys() == {"message", "advice"} for finding in document["findings"])
    assert "nonzero_static" in document["findings"][2]["advice"]
    assert document["summary"] == {
        "files_checked": 2,
        "files_with_repairs": 1,
        "files_excluded": 0,
        "files_failed": 1,
        "repairs": 1,
        "refused": 1,
        "left": 0,
    }
    after = json.loads(cli("fix", "--output-format", "json")[1])
    assert [finding["status"] for finding in after["findings"]] == ["error", "fixed"]
    assert rewritten(HERE) == {"pkg/model.py"}


def test_github_names_files_from_the_top_of_the_repository(cli, monkeypatch):
    write(HERE, PROJECT)
    monkeypatch.chdir("pkg")
    expected = [
        r"::error title=transpile \(error\),file=pkg/bad.py,line=2,col=12::bad.py:2:12 .+",
        r"::warning title=transpile \(branch\),file=pkg/model.py,line=5,col=5::model.py:5:5 .+",
        r"::notice title=transpile \(data-size\),file=pkg/stays.py,line=5,col=9::.+ By hand: .+",
        "Can fix 1 site in 1 of 2 files; 1 site refused; 1 file failed.",
    ]
    assert re.fullmatch("\n".join(expected) + "\n", cli("check", "--output-format", "github")[1])


def test_sarif(cli):
    write(HERE, PROJECT)
    document = json.loads(cli("check", "--output-format", "sarif", os.getcwd())[1])
    (run,), (invocation,) = document["runs"], document["runs"][0]["invocations"]
    assert document["version"] == "2.1.0" and not invocation["executionSuccessful"]
    assert [rule["id"] for rule in run["tool"]["driver"]["rules"]] == ["branch", "data-size"]

    def brief(entry):
        place = entry["locations"][0]["physicalLocation"]
        uri, region = place["artifactLocation"]["uri"], place["region"]
        return entry.get("ruleId"), entry["level"], uri, region["startLine"], region["startColumn"]

    assert list(map(brief, invocation["toolExecutionNotifications"] + run["results"])) == [
        (None, "error", "pkg/bad.py", 2, 12),
        ("branch", "warning", "pkg/model.py", 5, 5),
        ("data-size", "note", "pkg/stays.py", 5, 9),
    ]


def test_source_in_a_sarif_message_is_neither_link_nor_placeholder():
    document = as_sarif([Note("left", Path("a.py"), "`fs[i](1)` and `{0}`", 1)])
    (result,) = json.loads(document)["runs"][0]["results"]
    assert result["message"]["text"] == "left: `fs[i] (1)` and `{{0}}`"


@pytest.mark.parametrize("code", ["--diff", "-"])
def test_a_format_cannot_share_the_output_with_code(cli, code):
    assert cli("fix", "--output-format", "json", code)[:2] == (2, "")


def assert_inert(text):
    assert text.replace("\n", "").isprintable()
    assert not re.search(r"(?m)^\s*::|##(vso)?\[", text)


@pytest.fixture
def oddly_named():
    if sys.platform != "linux":
        pytest.skip("other systems refuse some of these names")
    write(HERE, dict.fromkeys(map(os.fsdecode, NAMES), STEP))


@pytest.mark.parametrize("source", [STEP, "import torch\nx = \x1b[2J\n"])
@pytest.mark.parametrize("form", ["text", "json", "github", "sarif"])
def test_names_and_source_stay_text(cli, oddly_named, form, source):
    write(HERE, dict.fromkeys(map(os.fsdecode, NAMES), source))
    _, out, err = cli("check", "--output-format", form)
    if form == "github":
        command = r"(?m)^::(warning|error) title=[^:,]+,file=[^:,]+,line=[25],col=5::(?!.*%0A)"
        out, commands = re.subn(command + r"(?=.*\.py:\d)", "> ", out)
        assert commands == len(NAMES)
    assert_inert(out + err)


def test_documents_give_odd_names_back_exactly(cli, oddly_named):
    findings = json.loads(cli("check", "--output-format", "json")[1])["findings"]
    texts = [finding["path"].encode() for finding in findings]  # A lone surrogate would raise.
    exact = (
        bytes.fromhex(f.get("path_hex", "")) or t for f, t in zip(findings, texts, strict=True)
    )
    assert set(exact) == set(NAMES)
    uris = re.findall(r'"uri": "([\w%.-]+)"', cli("check", "--output-format", "sarif")[1])
    assert set(map(unquote_to_bytes, uris)) == set(NAMES)


@pytest.mark.parametrize("path", ["{}/pkg/model.py", "pkg/../pkg/model.py", "link.py"])
def test_a_diff_names_the_file_as_git_needs_it(cli, tmp_path, path):
    write(HERE, {"pkg/model.py": STEP})
    Path("link.py").symlink_to("pkg/model.py")
    diff = cli("fix", "--diff", path.format(tmp_path))[1]
    assert diff.startswith("--- pkg/model.py\n+++ pkg/model.py\n")


def test_a_diff_quotes_odd_names_and_still_applies(cli, oddly_named):
    _, diff, err = cli("fix", "--diff")
    assert_inert(diff.replace("\t", "") + err)
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "apply", "-p0"], input=diff.encode(), check=True)
    assert len(rewritten(HERE)) == len(NAMES)


@pytest.mark.parametrize("code", ["--diff", "-"])
def test_code_is_exact_in_a_pipe_and_harmless_on_a_terminal(cli, monkeypatch, code):
    source = STEP.replace("relu(z)", "relu(z)  # \x1b[2J\x9b é").encode()
    write(HERE, {"model.py": source})
    assert "# \x1b[2J\x9b é\n" in cli("fix", code, stdin=source)[1]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "# \\x1b[2J\\x9b é\n" in cli("fix", code, stdin=source)[1]


def test_complaints_stay_text_too(cli, capsysbinary):
    write(HERE, {"\x1b[2J\n::x/pyproject.toml": "[", "\x1b[2J\n::x/a.py": STEP})
    status, _, err = cli("check")
    assert status == 2 and "not valid TOML" in err
    with pytest.raises(SystemExit):
        cli("check", "--\x1b[2J\n::x.py")
    assert_inert(err + capsysbinary.readouterr().err.decode())


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("ch", "check"),
        ("check --out", "--output-format"),
        ("check --output-format s", "sarif"),
        ("fix --enable dr", "drop-log"),
        ("rules bra", "branch"),
        ("fix mod", "model.py"),
        ("run mod", "model.py"),
    ],
)
def test_completion_in_bash(cli, words, expected):
    write(HERE, {"model.py": ""})
    press_tab = f"""
        COMP_WORDS=(transpile {words}); COMP_CWORD={len(words.split())}
        $(complete -p transpile | sed -E 's/.*-F ([^ ]+).*/\\1/'); echo "${{COMPREPLY[@]}}"
    """
    script = cli("completion", "bash")[1] + press_tab
    done = subprocess.run(["bash"], input=script, capture_output=True, text=True)
    assert done.stdout.split() == [expected]


def test_a_notebooks_cell_in_every_format(cli):
    cells = [{"cell_type": "code", "source": [source]} for source in ("x = 1", STEP)]
    write(HERE, {"a.ipynb": json.dumps({"nbformat": 4, "metadata": {}, "cells": cells})})
    assert cli("check")[1].startswith("a.ipynb:cell 2:5:5 branch")
    (finding,) = json.loads(cli("check", "--output-format", "json")[1])["findings"]
    assert (finding["cell"], finding["line"]) == (2, 5)
    assert "file=a.ipynb::a.ipynb:cell 2:5:5 " in cli("check", "--output-format", "github")[1]
    sarif = cli("check", "--output-format", "sarif")[1]
    assert "cell 2, line 5: " in sarif and "startLine" not in sarif
