"""Compares results whose sizes span orders of magnitude, where no absolute tolerance fits."""

from __future__ import annotations

import statistics
from collections.abc import Mapping

import torch

_SHARE = 1e-3
"""The error that is allowed, as a share of a tensor's largest element."""


def assert_close_at_scale(
    results: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor]
) -> None:
    if unmatched := results.keys() ^ wanted.keys():
        raise AssertionError(f"only one of it and eager mode has {min(unmatched)}")
    scales = {name: value.abs().max().item() for name, value in wanted.items()}
    # Some gradients are rounding errors alone, such as that of a key's bias.
    floor = statistics.median(scales.values()) / 10
    for name, value in wanted.items():
        torch.testing.assert_close(
            results[name],
            value,
            rtol=0,
            atol=_SHARE * max(scales[name], floor),
            msg=lambda text, name=name: f"{name}: {' '.join(text.split())}",
        )
