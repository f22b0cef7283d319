import subprocess
import sys
from pathlib import Path

import pytest
import torch
from branching import SharedProduct, arms

import transpile
from transpile.cli import main

SCRIPT = """
import torch
from branching import SharedProduct, arms

model = torch.compile(SharedProduct())
model(arms()[0]).sum().backward()
with torch.no_grad():
    while True:
        model(arms()[1])
"""


def parts(text):
    before, after = text.split("Before:")[1].split("After:")
    return before, after


def test_a_script_s_graphs_are_shown_repaired_for_training_and_inference(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "branching.py").write_text(Path(__file__).with_name("branching.py").read_text())
    command = [
        sys.executable,
        "-m",
        "transpile",
        "graph",
        "--verify",
        "--stop-after=2",
        "script.py",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, training, inference = done.stdout.split("== SharedProduct, ")
    assert training.startswith("with gradients: graph 1 of 1") and "# backward" in training
    assert inference.startswith("without gradients: graph 1 of 1")
    assert [part.count("mm(") for part in parts(training)] == [4, 2]
    assert [part.count(": f32[32, 160] = addmm(") for part in parts(inference)] == [2, 1]
    assert "sink-selects" in inference


def test_a_saved_program_is_shown(tmp_path, capsys):
    path = tmp_path / "model.pt2"
    torch.export.save(transpile.export(SharedProduct(), arms()[:1]), path)
    assert main(["graph", "--decompositions", "core", str(path)]) == 0
    assert [part.count("addmm(") for part in parts(capsys.readouterr().out)] == [2, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "no such file"),
        (["empty.pt2"], "not a file that torch.export.save wrote"),
        (["empty.pt2", "--verify"], "put --verify before it"),
    ],
)
def test_bad_input_is_named(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("empty.pt2").touch()
    assert main(["graph", *arguments]) == 2
    assert message in capsys.readouterr().err
