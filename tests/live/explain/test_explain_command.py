"""`transpile explain` on scripts as people write them."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from support.projects import write
from support.torch_releases import fails_before

from transpile import runtime

ROOT = Path(__file__).parents[3]
NET = """
    import sys
    import torch

    class Net(torch.nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            return h * 2 if x.sum() > 0 else h * 3

    net, x = Net(3, 3), torch.ones(3)
"""


@pytest.fixture
def script(command, tmp_path):
    def run(body, options="", arguments=""):
        write(tmp_path, {"net.py": NET, "run.py": f"from net import *\n{body}\n"})
        return command(f"explain {options} run.py {arguments}")

    return run


@pytest.mark.slow
@fails_before((2, 12), "torch alone compiles once less")
def test_the_manual_shows_what_the_example_gives(command, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    status, out, err = command("explain --json r.json --html r.html examples/train.py")
    assert status == 0 and out in (ROOT / "docs" / "explain.md").read_text(encoding="utf-8")
    phases = ("eager", "torch.compile", "repairing", "counting compilations")
    *progress, advice = err.splitlines()
    assert progress == [f"transpile: Encoder: {phase}" for phase in phases]
    assert advice.endswith("with no edit: transpile run --patch-torch examples/train.py")
    assert "<svg" in Path("r.html").read_text(encoding="utf-8")

    assert command("fix --from r.json")[0] == 0
    status, out, _ = command("explain --baseline r.json examples/train.py")
    assert (status, out.partition("\n")[0]) == (0, "Encoder: no graph breaks")


def test_a_script_that_only_calls_a_model_and_takes_arguments(script):
    body = "print(sys.argv[1:])\ntorch.nn.MSELoss()(net(x), x)\nsys.exit(0)"
    status, out, err = script(body, arguments="-n 3 --json mine")
    assert status == 0
    assert out.startswith("['-n', '3', '--json', 'mine']\nNet: 1 graph break: 1 repaired\n")
    assert "MSELoss" not in out and "the script compiles nothing" in err
    assert "--json went to the script" in err and not os.path.exists("mine")


@pytest.mark.parametrize(
    "body",
    [
        "transpile.compile(net, inplace=True)(x)",
        "with transpile.patch_torch():\n    net.compile()\nnet(x)",
        "transpile.compile(net).dynamo_ctx(net.forward)(x)",
    ],
)
def test_a_script_that_has_its_repairs_already(script, body):
    status, out, err = script(f"import transpile\n{body}")
    assert status == 0 and ": 1 graph break: 1 repaired\n" in out
    assert "compiles nothing" not in err and "--patch-torch" not in err


def test_an_endless_loop_is_stopped_after_a_count_of_calls(script):
    body = "net.compile()\nwhile True:\n    net(x).sum().backward()\n    print('step')"
    status, out, err = script(body, "--calls 2 --stop-after 5")
    assert (status, out.count("step\n")) == (0, 6)
    assert "on 2 calls" in out and "--stop-after" in err


def test_a_transform_does_not_stop_the_script_before_its_model_runs(script):
    body = """
class Transform(torch.nn.Module):
    def forward(self, x):
        return x
transform = Transform()
for _ in range(9):
    transform(x)
    torch.nn.Linear(3, 3)(x)
import os
os.chdir("..")
torch.compile(backend="eager")(lambda x: x + 1)(x)
"""
    status, out, _ = script(body, "--stop-after 2 --json r.json")
    assert status == 0 and out.startswith("<lambda>: no graph breaks") and "backend eager" in out
    assert not os.path.exists("r.json")  # It is where the command was given.


def test_a_module_that_ends_with_os_exit_gets_its_report(command, tmp_path, monkeypatch, capsys):
    class Ended(BaseException):
        pass

    def end(status):
        raise Ended(status)

    main = "import os, torch\ntorch.compile(torch.nn.ReLU())(torch.ones(1))\nos._exit(0)"
    write(tmp_path, {"pack/__init__.py": "", "pack/__main__.py": main})
    monkeypatch.setattr(os, "_exit", end)
    with pytest.raises(Ended, match="0"):
        command("explain -m pack")
    assert capsys.readouterr().out.startswith("ReLU: no graph breaks")


def test_a_wrong_repair_fails_the_command(script, monkeypatch):
    real = runtime.where
    monkeypatch.setattr(runtime, "where", lambda test, a, b, *rest: real(test, b, a, *rest))
    status, out, _ = script("torch.compile(net)(x)")
    assert status == 1 and re.search("Outputs +DIFFERED", out)


def test_a_baseline_passes_in_another_checkout_until_a_break_is_new(script, command, monkeypatch):
    assert script("torch.compile(net)(x)", "--json base.json")[0] == 0
    moved = NET.replace("import sys", "import sys  # moved\n\n").replace("h * 3", "h*3 # 'a'")
    write(Path("other"), {"pyproject.toml": "", "net.py": moved + "    net(x)\n"})
    monkeypatch.chdir("other")
    status, out, _ = command("explain --baseline ../base.json net.py")
    assert (status, out.splitlines()[-1]) == (0, "No break beyond the baseline.")

    write(Path(), {"net.py": moved.replace("h = s", "print(x); h = s") + "    net(x)\n"})
    status, out, _ = command("explain --baseline ../base.json --json new.json net.py")
    assert status == 1 and "net.py:9 new graph break: print(x);" in out
    assert len(json.loads(Path("new.json").read_text())["models"][0]["breaks"]) == 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("net(x)\nraise KeyError('lost')", "KeyError: 'lost'\ntranspile: run.py failed"),
        ("def broken(:", "SyntaxError"),
        ("net(x)\nsys.exit(3)", "run.py exited with 3"),
        ("sys.exit('no data')", "run.py exited with 'no data'"),
        ("pass", "run.py compiles and calls no model"),
        ("torch.compile(net)", "run.py calls nothing that it compiles"),
    ],
)
def test_a_script_that_gives_nothing_to_explain_is_an_error(script, body, message):
    before = torch.compile, torch.nn.Module.__call__, os._exit
    status, out, err = script(body, "--json r.json")
    assert (status, out) == (2, "") and message in err and "explaining" not in err
    assert not os.path.exists("r.json")
    assert (torch.compile, torch.nn.Module.__call__, os._exit) == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a script"),
        ("gone.py", "cannot run gone.py: no such file"),
        ("-m gone", "no module named 'gone'"),
        ("--baseline gone.json run.py", "gone.json: cannot read"),
        ("--baseline cut.json run.py", "cut.json: not valid JSON"),
        ("--json run.py run.py", "will not write a report over the source file"),
        ("--html gone/r.html run.py", "its directory does not exist"),
        ("--json r --html r run.py", "name the same file"),
        ("--calls 0 run.py", "--calls must be at least 1"),
        ("--backend none run.py", "unknown backend 'none'"),
        ("--enable none run.py", "none"),
    ],
)
def test_a_wrong_command_line_is_reported_before_the_script_runs(command, tmp_path, line, message):
    write(tmp_path, {"run.py": "print('ran')", "cut.json": '{"format": "transp'})
    status, out, err = command(f"explain {line}")
    assert (status, out) == (2, "") and message in err
