import json
import sys
from pathlib import Path

import pytest
from support.projects import python


@pytest.mark.skipif(sys.platform == "win32", reason="gloo's loopback is chosen by a Unix name")
def test_two_ranks_train_save_and_resume_with_no_edit(tmp_path, backend):
    script = Path(__file__).with_name("fsdp_ranks.py")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    command = "-m", "transpile", "run", "--patch-torch", script, backend
    done = python(*command, cwd=tmp_path, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stderr  # Each rank compares its weights with eager mode's.
    for rank in (0, 1):
        counts = json.loads((tmp_path / f"rank{rank}.json").read_text())
        # An all-gather comes before each sharded layer, outside any graph. With all of the model
        # compiled, the embedding, the mask, RoPE and the norm then each have one too.
        assert counts == {"root": [1] * 4, "layers": [2] * 4, "nested": [6] * 4}
