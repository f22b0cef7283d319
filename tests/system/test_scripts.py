"""What the scripts take for granted. tests/device/test_gpu_script.py is for scripts/gpu."""

import re
from pathlib import Path

from support.projects import python, write

ROOT = Path(__file__).parents[2]

SAMPLE = """
import subprocess, sys
import pytest, torch

def traces(backend):
    assert torch.compile(lambda x: x + 1, backend=backend)(torch.zeros(())) == 1

def test_inductor(): traces("inductor")
def test_second_to_trace(): traces("eager")
def test_third_to_trace(): torch.compiler.reset(); traces("eager")
def test_export(): torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
def test_subprocess(): subprocess.run([sys.executable, "-c", ""])
@pytest.mark.slow
def test_marked(): pass
def test_passing(): pass
def test_failing(): assert False
"""


def test_a_quick_run_skips_only_what_is_slow(tmp_path):
    write(tmp_path, {"test_sample.py": SAMPLE})
    command = ["-m", "pytest", "-p", "support.quick", "-v"]
    done = python(*command, cwd=tmp_path, PYTHONPATH=str(ROOT / "tests"))
    assert dict(re.findall(r"^test_sample.py::test_(\w+) ([A-Z]+)", done.stdout, re.MULTILINE)) == {
        **dict.fromkeys(["inductor", "third_to_trace", "export", "subprocess"], "SKIPPED"),
        "marked": "SKIPPED",
        "second_to_trace": "PASSED",
        "passing": "PASSED",
        "failing": "FAILED",
    }


def test_the_tests_that_scripts_name_exist():
    scripts = (path for path in (ROOT / "scripts").iterdir() if path.is_file())
    named = {name for path in scripts for name in re.findall(r"tests/[\w/.*]*\w", path.read_text())}
    assert "tests/released" in named
    assert [name for name in named if not any(ROOT.glob(name))] == []
