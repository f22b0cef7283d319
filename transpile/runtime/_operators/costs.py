"""FLOP counts, to weigh operators against the graph break that running them would save."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from transpile.runtime._private import nodes
from transpile.runtime._private.replays import Call, Replay

MOST_WASTED_FLOPS = {"cpu": 2 * 10**6}
"""From here on, `benchmarks.arm_cost` finds a conditional to be faster than a select."""
MOST_WASTED_FLOPS_ON_ACCELERATOR = 10**10
"""An estimate: 0.2 ms at 50 TFLOP/s, for a break with its host-device sync."""
_FEWEST_ROWS = 5
"""A product of fewer rows takes as long, since it waits for its weight to be read."""
_SECOND_FACTOR = {"addmm": "mat2", "baddbmm": "batch2", "bmm": "mat2", "mm": "mat2"}


def share_of_limit(replays: Iterable[Replay]) -> float:
    """Above 1, they are too heavy to run for nothing."""
    share = 0.0
    for replay in replays:
        for tensor in nodes.tensors_in(list(replay.results))[-1:]:
            limit = MOST_WASTED_FLOPS.get(tensor.device.type, MOST_WASTED_FLOPS_ON_ACCELERATOR)
            share += flops(replay) / limit
    return share


def flops(replay: Replay) -> int:
    pairs = zip(replay.calls or (), replay.results, strict=False)
    return sum(_flops(call, one) for call, made in pairs for one in nodes.tensors_in(made)[:1])


def _flops(call: Call, result: torch.Tensor) -> int:
    if call.name in _SECOND_FACTOR:
        factor = call.arguments[_SECOND_FACTOR[call.name]]
        return 2 * max(
            _count(*result.shape, factor.shape[-2]), _FEWEST_ROWS * _count(*factor.shape)
        )
    if call.name == "convolution":
        return 2 * _count(*result.shape, *call.arguments["weight"].shape[1:])
    if call.name.startswith("_scaled_dot_product"):
        return 4 * _count(*result.shape, call.arguments["key"].shape[-2])
    return 0


def _count(*sizes: Any) -> int:
    return math.prod(map(nodes.likely_size, sizes))
