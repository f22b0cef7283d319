"""The tables to start from. Every formula is torch's: textbook ones fail at the extremes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from transpile.graph._private.schemas import Overload, get_decompositions
from transpile.graph.decompositions.names import expand
from transpile.graph.operators.extensions import extension_decompositions

Rules = dict[Overload, Callable[..., Any]]

# Operators that the core preset keeps whole, and that StableHLO has no counterpart of.
_FOR_LOWERING = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _log_softmax
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _softmax addmv as_strided_copy dist elu gelu
    grid_sampler_2d leaky_relu linalg_vector_norm narrow_copy native_batch_norm native_dropout
    native_group_norm native_layer_norm new_empty_strided permute_copy special_ndtri unbind_copy
    upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d view_copy
"""


def _core() -> Rules:
    return dict(torch.export.default_decompositions().materialize())  # type: ignore[arg-type]


def _lowering() -> Rules:
    operators = [op for name in _FOR_LOWERING.split() for op in expand(f"aten.{name}")]
    formulas: Any = get_decompositions(operators)
    rules: Rules = _core() | formulas | extension_decompositions()
    for operator in (torch.ops.aten.index_add.default, torch.ops.aten.index_copy.default):
        rules[operator] = _without_wrapping(rules[operator])
    return rules


def _without_wrapping(rule: Callable[..., Any]) -> Callable[..., Any]:
    """torch's formula would count a negative index from the end, where the kernel rejects it."""

    def checked(x: torch.Tensor, dim: int, index: torch.Tensor, *rest: Any, **named: Any) -> Any:
        too_great = x.shape[dim] if x.dim() else 1
        return rule(x, dim, index.masked_fill(index < 0, too_great), *rest, **named)

    return checked


PRESETS: dict[str, Callable[[], Rules]] = {"none": dict, "core": _core, "lowering": _lowering}
