"""The pytest plugin with which scripts/gpu runs tests on `--device`.

The runtime's tests name no device, so for them it becomes torch's default device.
Outcomes go to a journal, so that a new process can go on where the last one ended.
"""

import json
import os
from pathlib import Path

import pytest
import torch

_RESTART = 70


def pytest_addoption(parser):
    parser.addoption("--device", required=True)
    parser.addoption("--journal", required=True, type=Path)


def pytest_configure(config):
    device = os.environ["TRANSPILE_TEST_DEVICE"] = config.option.device
    if all(Path(file).parent.name == "runtime" for file in config.args):
        torch.set_default_device(device)
    torch.backends.cudnn.allow_tf32 = False  # it rounds by more than the tests' tolerance
    config.pluginmanager.register(_Journal(config.option.journal))


class _Journal:
    def __init__(self, path):
        self._path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self._outcomes = dict(map(json.loads, lines))

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.nodeid not in self._outcomes]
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
