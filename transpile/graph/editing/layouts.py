"""Compares the dtypes, shapes and strides of fake tensors.

Strides count. A view may fail on other strides, and a kernel may round otherwise.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from transpile.graph._private.fakes import SYMBOLS

_ALIGNMENT = 64
"""In bytes. BLAS picks its path by alignment."""


def is_alike(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_alike, first, second))
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return type(first) is type(second) and (
            first is None or isinstance(first, (int, float, *SYMBOLS))
        )
    return (
        has_same_type(first, second)
        and first.layout == torch.strided
        and are_equal(first.stride(), second.stride())
        and (first.is_conj(), first.is_neg()) == (second.is_conj(), second.is_neg())
        and _is_aligned(first, second)
    )


def has_same_type(first: torch.Tensor, second: torch.Tensor) -> bool:
    kinds = ((tensor.dtype, tensor.device, tensor.layout) for tensor in (first, second))
    return len(set(kinds)) == 1 and are_equal(first.shape, second.shape)


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def _is_aligned(first: torch.Tensor, second: torch.Tensor) -> bool:
    apart = (first.storage_offset() - second.storage_offset()) * first.element_size()
    return statically_known_true(apart % _ALIGNMENT == 0)


def has_one_element(value: object) -> bool:
    return isinstance(value, torch.Tensor) and are_equal(value.shape, [1] * value.dim())
