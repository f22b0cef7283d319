"""DDP on two gloo ranks that take different arms. One launch runs all the scenarios."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ranks.adamw import STEPS

from transpile.cli import main

PROGRAM = Path(__file__).parent / "ranks"

# The model, what repairs it, and where it is compiled relative to DDP.
SCENARIOS = [
    ("Branching", "hook", "inside"),
    ("Branching", "hook", "outside"),
    ("Branching", "compile", "inside"),
    ("Branching", "compile", "outside"),
    ("DecidedAhead", "hook", "outside"),
    ("DecidedAhead", "compile", "inside"),
    ("Collective", "hook", "outside"),
    ("Collective", "compile", "inside"),
]
# Twenty AdamW steps: the model, and what repairs it.
TRAININGS = [("two_arms", "fix"), ("two_arms", "compile")]
if importlib.util.find_spec("transformers"):
    TRAININGS.append(("bart", "hook"))


def launch(root):
    for name in ("train.py", "adamw.py"):
        shutil.copy(PROGRAM / name, root)
    shutil.copytree(Path(__file__).parents[1] / "support", root / "support")
    for name in ("hooked.py", "fixed.py", "plain.py"):
        shutil.copy(PROGRAM / "nets.py", root / name)
    main(["fix", str(root / "fixed.py")])
    command = [
        *(sys.executable, "-m", "transpile", "run", "--package", "hooked"),
        *("--package", "transformers.models.bart.modeling_bart"),
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={root}/store"),
        *("train.py", json.dumps([SCENARIOS, TRAININGS])),
    ]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    launcher = subprocess.Popen(command, cwd=root, env=environment, stderr=subprocess.PIPE)
    try:
        errors = launcher.communicate(timeout=600)[1]
    except subprocess.TimeoutExpired:
        launcher.terminate()  # Unlike a kill, this lets torchrun end its workers.
        errors = b"the ranks hang\n" + launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 0, errors.decode()


@pytest.mark.skipif(sys.platform == "win32", reason="gloo's loopback is chosen by a Unix name")
def test_ranks_that_take_different_arms_train_as_the_original_does(tmp_path):
    launch(tmp_path)  # Each rank compares its gradients, weights, buffers, output and errors.
    for rank in (0, 1):
        results, trainings = json.loads((tmp_path / f"rank{rank}.json").read_text())
        for scenario, (graphs, branch_is_in_graph) in zip(SCENARIOS, results, strict=True):
            assert branch_is_in_graph == (scenario[0] == "Branching"), scenario
            assert graphs > 1, scenario  # split at the buckets, or broken at the collective
        for training, graphs in zip(TRAININGS, trainings, strict=True):
            assert graphs[1:] == [1] * (STEPS - 1), training  # Each model fits into one bucket.
