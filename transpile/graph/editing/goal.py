"""The options and assumptions under which a graph is optimised."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node


@dataclass(frozen=True)
class Goal:
    fast_math: bool = False
    freeze: bool = False
    protect: Callable[[Node], bool] | None = None
    keeps_gradients: bool = False
    """Autograd will see the graph later. In a backend it has been there already."""
    are_inputs_fixed: bool = True
    """Dynamo guards dtypes and strides. An exported program guards neither."""
    may_add_constants: bool = True
    held: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The tensors behind those placeholders, by name, that the caller does not pass."""


Optimise = Callable[[GraphModule, Goal, Mapping[str, Any]], object]
"""Runs the passes in place. It is given real values of placeholders, by name, to verify with."""
