"""Peak memory, from torch's allocators. The compiler's own heap is therefore not in it."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable

import torch

from benchmarks import internals


def peak(step: Callable[[], object], device: str) -> int:
    """The most bytes of tensors that steps hold at once, besides those that exist already.

    There are two steps, so that what the first leaves behind counts in the second.
    """
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        step()
        return torch.cuda.max_memory_allocated() - before + _held_by_cuda_graphs()
    with internals.cpu_allocations() as changes:
        step()
        step()
    return max(itertools.accumulate(changes, initial=0))


def _held_by_cuda_graphs() -> int:
    """A replay allocates nothing: it works in a pool that was set aside when it was recorded."""
    segments = torch.cuda.memory_snapshot()
    return sum(one["total_size"] for one in segments if any(one["segment_pool_id"]))
