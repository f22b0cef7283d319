"""Times two forms of a model in alternating rounds, so that a busy machine slows both alike."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from transpile.live.explain import runs
from transpile.live.explain.calls import Call
from transpile.live.explain.results import Latency, Timing
from transpile.live.swaps import suspended

_ROUNDS = 15
_SECONDS_A_ROUND = 0.05
_FEWEST_CALLS, _MOST_CALLS = 3, 200


def measure(
    before: Callable[..., Any], after: Callable[..., Any], call: Call, backward: bool, resets: bool
) -> Latency:
    """With `resets`, the model changes as it runs, and is rolled back before each call."""
    medians: dict[bool, list[float]] = {False: [], True: []}
    for number in range(_ROUNDS):
        for is_after in (False, True) if number % 2 else (True, False):
            with contextlib.nullcontext() if is_after else suspended():
                seconds = _round(after if is_after else before, call, backward, resets)
            medians[is_after].append(1000 * seconds)
    return Latency(_timing(medians[False]), _timing(medians[True]), _ROUNDS, backward)


def _round(function: Callable[..., Any], call: Call, backward: bool, resets: bool) -> float:
    times: list[float] = []
    leaves = runs.leaves_of(call, call.prepare()) if backward else {}
    deadline = float("inf")
    while len(times) <= _FEWEST_CALLS or (time.monotonic() < deadline and len(times) < _MOST_CALLS):
        arguments = call.prepare() if resets else call.arguments()
        with call.modes.entered():
            start = _now()
            result = function(*arguments.args, **arguments.kwargs)
            seconds = _now() - start
        if backward:
            seconds += _backward(result, call, list({**leaves, **arguments.leaves}.values()))
        times.append(seconds)
        deadline = min(deadline, time.monotonic() + _SECONDS_A_ROUND)
    return statistics.median(times[1:])  # The first finds cold caches, and may compile.


def _backward(result: object, call: Call, leaves: list[torch.Tensor]) -> float:
    values = call.walk_output(result).objects.values()
    outputs = [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]
    weights = [torch.ones_like(output) for output in outputs]
    start = _now()
    runs.backward(outputs, leaves, weights)
    return _now() - start


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def _timing(milliseconds: list[float]) -> Timing:
    low, median, high = statistics.quantiles(milliseconds, n=4)
    return Timing(median, low, high)
