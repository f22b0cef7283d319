"""The tables to start from. Every formula is torch's: textbook ones fail at the extremes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from transpile.graph._private.overloads import Overload, torch_decompositions
from transpile.graph.decompositions.names import expand

Rules = dict[Overload, Callable[..., Any]]

# Operators that core ATen keeps whole, and that StableHLO has no counterpart of.
_FOR_LOWERING = (
    "aten._log_softmax",
    "aten._softmax",
    "aten.native_group_norm",
    "aten.native_layer_norm",
)


def _core() -> Rules:
    return dict(torch.export.default_decompositions().materialize())  # type: ignore[arg-type]


def _lowering() -> Rules:
    return _core() | torch_decompositions(op for name in _FOR_LOWERING for op in expand(name))


PRESETS: dict[str, Callable[[], Rules]] = {"none": dict, "core": _core, "lowering": _lowering}
