"""The pytest plugin with which scripts/gpu runs tests on `--device`.

The runtime's tests name no device, so for them it becomes torch's default device.
Outcomes go to a journal, so that a new process can go on where the last one ended.
"""

import itertools
import json
import os
from pathlib import Path

import pytest
import torch

_RESTART = 70
_replays = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--device", required=True)
    parser.addoption("--journal", required=True, type=Path)
    parser.addoption("--shard", required=True, type=int, nargs=2, help="which, and of how many")
    parser.addoption("--cuda-graphs", action="store_true")


def pytest_configure(config):
    device = os.environ["TRANSPILE_TEST_DEVICE"] = config.option.device
    if all(Path(file).parent.name == "runtime" for file in config.args):
        torch.set_default_device(device)
    torch.backends.cudnn.allow_tf32 = False  # it rounds by more than the tests' tolerance
    if config.option.cuda_graphs:
        os.environ["TRANSPILE_TEST_CUDA_GRAPHS"] = "1"
        torch.cuda.CUDAGraph.replay = _counted(torch.cuda.CUDAGraph.replay)
    config.pluginmanager.register(_Journal(config.option.journal, *config.option.shard))


def _counted(replay):
    return lambda graph: (next(_replays), replay(graph))[1]


def pytest_terminal_summary(terminalreporter, config):
    if config.option.cuda_graphs and config.option.device == "cuda":
        terminalreporter.write_line(f"{next(_replays)} CUDA graphs were replayed")


class _Journal:
    def __init__(self, path, shard, shards):
        self._path, self._shard = path, slice(shard, None, shards)
        texts = (journal.read_text() for journal in path.parent.glob("*.jsonl"))
        self._outcomes = dict(json.loads(line) for text in texts for line in text.splitlines())

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items[self._shard] if item.nodeid not in self._outcomes]
        for item in items:
            if "heavy" in item.name and item.path.parent.name == "runtime":
                item.add_marker(pytest.mark.skip(reason="the arm is heavy only for a CPU"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self._write(item.nodeid, "unfinished")
        result = yield
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError as error:
            self._write(item.nodeid, "lost the device")
            pytest.exit(f"{item.nodeid}: {error}", _RESTART)
        return result

    def pytest_runtest_logreport(self, report):
        if (report.when == "call" or not report.passed) and self._outcomes[
            report.nodeid
        ] != "failed":
            self._write(report.nodeid, report.outcome)

    def _write(self, test, outcome):
        self._outcomes[test] = outcome
        with self._path.open("a") as journal:
            print(json.dumps([test, outcome]), file=journal)
