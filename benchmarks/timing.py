"""Clocks and interleaved rounds."""

from __future__ import annotations

import os
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")

SLICE = 0.015
"""Seconds for one variant in one round. Short, so that all see the machine in the same state."""


def cpu_with_children() -> float:
    """Counts the C++ compiler, and not the time that other programs take."""
    return sum(os.times()[:4])


def clock_for(device: str) -> Callable[[], float]:
    return _after_synchronizing if device == "cuda" else time.process_time


def _after_synchronizing() -> float:
    import torch  # the process that starts the workers does without it

    torch.cuda.synchronize()
    return time.perf_counter()


def per_call(call: Callable[[], object], clock: Callable[[], float]) -> float:
    """The median over one slice. The first call only refills the processor's caches."""
    call()
    times: list[float] = []
    while sum(times) < SLICE:
        began = clock()
        call()
        times.append(clock() - began)
    return statistics.median(times)


def interleaved(names: Iterable[_T], rounds: int) -> Iterator[_T]:
    """Each name once in each round, in an order that changes."""
    order, shuffle = list(names), random.Random(0).shuffle
    for _ in range(rounds):
        shuffle(order)
        yield from order
