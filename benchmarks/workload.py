"""A model with its inputs, and how a program calls it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

Inputs = dict[str, Any]
Call = Callable[..., Any]
"""The model, compiled or not."""


def _once(call: Call, inputs: Inputs) -> Mapping[str, Any]:
    return call(**inputs)


class Workload(NamedTuple):
    model: torch.nn.Module
    inputs: Inputs
    disturb: Callable[[Inputs], object] | None = None
    """Changes the inputs so that they take the other arm, or fail the check."""
    run: Callable[[Call, Inputs], Mapping[str, Any]] = _once
    calls: int = 1
    """Of the model, in one run. Times and launches are for one of them."""
    is_typical: Callable[[], bool] = lambda: True
    """Whether the last run did the usual amount of work, if that depends on its draws."""
    is_scaled: bool = False
    """Its results are far from 1, so errors are measured against the size of each tensor."""
