"""scripts/gpu, as far as it can be tried without a device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "scripts"))
import gpu_parts  # noqa: E402

TESTS = """
import os, signal, pytest

def test_passing(): pass
def test_crashing(): os.kill(os.getpid(), signal.SIGKILL)
def test_failing(): assert False
def test_skipped(): pytest.skip()
"""
# The plugin needs little of torch, whose import would be most of this file's time.
TORCH = """
from types import SimpleNamespace as Namespace

backends = Namespace(cudnn=Namespace())
cuda = Namespace(is_available=lambda: False, is_initialized=lambda: False)
"""


@pytest.fixture(autouse=True)
def _torch_without_cuda(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(TORCH)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)


@pytest.fixture
def kinds(tmp_path, monkeypatch):
    (tmp_path / "tests" / "device").mkdir(parents=True)
    (tmp_path / "tests" / "device" / "test_real_sample.py").write_text(TESTS)
    monkeypatch.setattr(gpu_parts, "ROOT", tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parent)]))
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        options = gpu_parts.parse(["--rehearse", "--folder", "results", "--jobs=2", *arguments])
        return gpu_parts.Part("kinds", sys.executable, options).run()

    return run


def test_without_a_device_it_says_so_and_exits_with_2():
    environment = os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(
        [ROOT / "scripts" / "gpu"], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 2 and "finds no CUDA device" in done.stderr


def test_a_new_process_goes_on_after_a_crash(kinds, capsys):
    assert kinds() == (False, "1 failed, 1 passed, 1 skipped, 1 unfinished")
    assert "UNFINISHED tests/device/test_real_sample.py::test_crashing" in capsys.readouterr().out


def test_a_part_that_runs_out_of_time_fails_and_can_be_resumed(kinds):
    assert kinds("-k", "passing") == (True, "1 passed")
    assert kinds("--resume", "--seconds", "0") == (
        False,
        "1 passed; out of time, go on with --resume",
    )
    assert kinds("--resume", "-k", "skipped") == (True, "1 passed, 1 skipped")
