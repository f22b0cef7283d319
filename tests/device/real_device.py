"""Measures one call on a CUDA device. A rehearsal runs on the CPU, with no waits or replays."""

import contextlib
import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).resolve().parents[2]))
from benchmarks import internals  # noqa: E402

DEVICE = os.environ.get("TRANSPILE_TEST_DEVICE", "cuda")
IS_CUDA = DEVICE == "cuda"
needs_cuda = pytest.mark.skipif(IS_CUDA and not torch.cuda.is_available(), reason="needs CUDA")
_SETTLING_CALLS = 4


@dataclass
class Measured:
    result: object
    waits: int
    graphs: int
    cuda_graphs: int


def step(call, *args, **kwargs):
    torch.compiler.cudagraph_mark_step_begin()
    return call(*args, **kwargs)


def measured(call, *args, **kwargs):
    """After the calls that compile, warm up and record."""
    for _ in range(_SETTLING_CALLS):
        step(call, *args, **kwargs)
    with internals.launches() as launches, _synchronizations() as seen:
        result = step(call, *args, **kwargs)
    waits = sum("called a synchronizing" in str(warning.message) for warning in seen)
    return Measured(result, waits, launches["graphs"], launches["CUDA graphs"])


def operators_in(call, *args):
    """The names of those that one call dispatches. Inductor's own kernels are not among them."""
    call(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(*args)
    return [event.name for event in profile.events()]


@contextlib.contextmanager
def _synchronizations():
    set_mode = torch.cuda.set_sync_debug_mode if IS_CUDA else lambda _: None
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        set_mode("warn")
        try:
            yield seen
        finally:
            set_mode("default")
