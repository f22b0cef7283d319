"""The plug-in behind `scripts/test --quick`, which skips a test when that starts something slow.

It skips those that start Inductor or another Python, and in each file all but the first few that
trace with Dynamo or `torch.export`. Only a test that is slow for another reason needs `slow`.
"""

import collections
import functools
import importlib
import subprocess
import sys

import pytest

TRACING_TESTS_IN_A_FILE = 2

_tracing = collections.defaultdict(set)
_running = None


def _before(owner, name, check):
    original = getattr(owner, name)

    @functools.wraps(original)
    def checked(*args, **options):
        check(*args, **options)
        return original(*args, **options)

    setattr(owner, name, checked)


def _on_process(_, args, *more, **options):
    if args[0] == sys.executable:
        pytest.skip("--quick: it starts a subprocess")


def _on_inductor(*args, **options):
    pytest.skip("--quick: it starts Inductor")


def _on_trace(*args, **options):
    admitted = _tracing[_running.path]
    if len(admitted) < TRACING_TESTS_IN_A_FILE:
        admitted.add(_running)
    elif _running not in admitted:
        pytest.skip("--quick: enough tests of this file have traced")


def pytest_collection_finish():
    _before(subprocess.Popen, "__init__", _on_process)
    if "torch" in sys.modules:
        _before(importlib.import_module("torch._inductor.compile_fx"), "compile_fx", _on_inductor)
        _before(importlib.import_module("torch._dynamo.convert_frame"), "_compile", _on_trace)
        _before(importlib.import_module("torch.export._trace"), "_export", _on_trace)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    global _running
    _running = item
    if item.get_closest_marker("slow") or item.get_closest_marker("install"):
        pytest.skip("--quick: it is marked as slow")
