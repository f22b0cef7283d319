"""What the benchmark needs from torch's private API."""

from __future__ import annotations

import collections
import contextlib
import importlib
import time
from collections.abc import Iterator
from unittest import mock

import torch
from torch._C._dynamo.eval_frame import set_guard_complete_hook
from torch._dynamo.utils import counters
from torch._inductor.output_code import CompiledFxGraph


def capture_data_dependent_values() -> None:
    torch._dynamo.config.capture_scalar_outputs = True
    torch._dynamo.config.capture_dynamic_output_shape_ops = True


def draw_as_eager_mode(*, numpy_too: bool) -> None:
    torch._inductor.config.fallback_random = True
    torch._dynamo.config.use_numpy_random_stream = numpy_too


def import_inductor() -> None:
    importlib.import_module("torch._inductor.compile_fx")


def forget_compilations() -> None:
    torch.compiler.reset()
    counters.clear()


def compilations() -> int:
    return counters["stats"]["unique_graphs"]


def disk_cache() -> dict[str, int]:
    """Lookups in Inductor's FX cache and AOTAutograd's cache together."""
    return {
        outcome: counters["inductor"][f"fxgraph_cache_{outcome}"]
        + counters["aot_autograd"][f"autograd_cache_{outcome}"]
        for outcome in ("hit", "miss", "bypass")
    }


@contextlib.contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """Once it ends, the bytes of each allocation in order, and negative ones for each release."""
    changes: list[int] = []
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield changes
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    changes += (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))


@contextlib.contextmanager
def ends_of_guards() -> Iterator[list[float]]:
    """Collects the moments at which a frame's guards have run, by `time.perf_counter`."""
    moments: list[float] = []

    def note(is_hit: bool) -> bool:
        moments.append(time.perf_counter())
        return is_hit

    earlier = set_guard_complete_hook(note)
    try:
        yield moments
    finally:
        set_guard_complete_hook(earlier)


@contextlib.contextmanager
def launches() -> Iterator[collections.Counter[str]]:
    """Counts the compiled graphs that run, the CUDA graphs that are replayed, and their errors."""
    counts = collections.Counter[str]()

    def counting(owner: type, method: str, name: str) -> contextlib.AbstractContextManager[object]:
        original = getattr(owner, method)

        def counted(*args: object) -> object:
            counts[name] += 1
            try:
                return original(*args)
            except Exception:
                counts["errors"] += 1
                raise

        return mock.patch.object(owner, method, torch.compiler.disable(counted))

    with (
        counting(CompiledFxGraph, "__call__", "graphs"),
        counting(torch.cuda.CUDAGraph, "replay", "CUDA graphs"),
    ):
        yield counts
