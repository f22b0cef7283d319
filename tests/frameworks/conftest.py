"""Tests against the real packages, on tiny models with random weights. Run `scripts/frameworks`."""

import os

import pytest
import torch
from framework_support import counting_graphs

import transpile
from transpile.live import swaps


def pytest_addoption(parser):
    parser.addoption("--backend", default="inductor", help="such as aot_eager, which is quicker")


@pytest.fixture
def backend(request):
    return request.config.getoption("--backend")


@pytest.fixture
def graphs():
    with counting_graphs() as counts:
        yield counts


@pytest.fixture(autouse=True)
def _patched_torch():
    """Each test meets the packages' code as it is written, and accelerate without state."""
    from accelerate.state import AcceleratorState

    environment = dict(os.environ)
    torch.compiler.reset()
    with transpile.patch_torch():
        yield
    for unit in swaps._units.values():
        unit.requests.clear()
    swaps.apply(list(swaps._units.values()))
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(environment)
