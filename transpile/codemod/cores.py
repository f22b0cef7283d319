"""How many processes are worth starting."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

# About what one core rewrites in the time that a worker takes to get going.
_BYTES_PER_WORKER = 400_000
_WINDOWS_LIMIT = 60  # It can wait for no more pipes at once.
_QUOTAS = (
    ("/sys/fs/cgroup/cpu.max",),
    ("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
)


def worker_count(sizes: Sequence[int], asked: int | None) -> int:
    """For files of these sizes. Below 2, the work is best done in this process."""
    count = asked or min(sum(sizes) // _BYTES_PER_WORKER, _usable_cores())
    return min(count, len(sizes), _WINDOWS_LIMIT if sys.platform == "win32" else count)


def _usable_cores() -> int:
    """A container sees all the cores of its host, and may be allowed the time of two."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for paths in _QUOTAS:
        with suppress(OSError, ValueError):  # No limit reads "max" or -1.
            quota, period = (int(word) for path in paths for word in _words(path))
            if quota > 0:
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def _words(path: str) -> list[bytes]:
    with open(path, "rb") as file:
        return file.read().split()
