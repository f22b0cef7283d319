"""Compares tensors, bit for bit or within a tolerance, and says how they differ."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Tolerance = Callable[[torch.Tensor], tuple[float, float]]
"""Gives `rtol` and `atol` for an expected tensor of floats or complex numbers."""

ROUNDING = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float32: 1e-4, torch.float64: 1e-9}
"""The relative error of a whole graph whose operations are reordered or fused."""


class Mismatch(NamedTuple):
    actual: str
    expected: str
    """The two types, the two plain values, or the first two elements that differ."""
    extent: str = ""
    """How many elements differ, and by how much, if the types agree."""
    item: str = ""


def mismatch(
    actual: Any, expected: Any, tolerance: Tolerance | None, *, only_where_finite: bool = False
) -> Mismatch | None:
    """The first, in nested lists and tuples. With no tolerance, the sign of a zero counts too.

    NaN equals NaN. `only_where_finite` passes over the elements that are not finite in `expected`.
    """
    if actual is expected:
        return None
    is_sequence = isinstance(actual, list | tuple) and isinstance(expected, list | tuple)
    if is_sequence and len(actual) == len(expected):
        for at, pair in enumerate(zip(actual, expected, strict=True)):
            if found := mismatch(*pair, tolerance, only_where_finite=only_where_finite):
                return found._replace(item=f"item {at}: {found.item}") if expected[1:] else found
        return None
    is_tensor = isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)
    outlines = _outline(actual), _outline(expected)
    if outlines[0] != outlines[1] or not (is_tensor or type(actual) is type(expected)):
        return Mismatch(*outlines)
    if not is_tensor or expected.is_meta:
        return None
    ours, theirs = elements(actual), elements(expected)
    is_wrong = ~_are_close(
        ours, theirs, tolerance(expected) if tolerance and is_inexact(theirs) else None
    )
    if only_where_finite:
        is_wrong &= theirs.isfinite()
    if not is_wrong.any():
        return None
    ours, theirs = ours[is_wrong], theirs[is_wrong]
    extent = f"in {len(ours)} of {is_wrong.numel()} elements{_largest_error(ours, theirs)}"
    return Mismatch(str(ours[0].item()), str(theirs[0].item()), extent)


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def elements(tensor: torch.Tensor) -> torch.Tensor:
    """As a dense tensor of a dtype that every operator takes."""
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if is_inexact(tensor) and tensor.dtype.to_real().itemsize < 4:
        return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    return tensor


def finite_magnitudes(tensor: torch.Tensor) -> torch.Tensor:
    dense = elements(tensor)
    return dense[dense.isfinite()].abs()


def _are_close(
    a: torch.Tensor, b: torch.Tensor, bounds: tuple[float, float] | None
) -> torch.Tensor:
    if bounds:
        return torch.isclose(a, b, *bounds, equal_nan=True)
    if b.is_complex():
        return _are_close(a.real, b.real, None) & _are_close(a.imag, b.imag, None)
    if b.is_floating_point():
        return ((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())
    return a == b


def _largest_error(a: torch.Tensor, b: torch.Tensor) -> str:
    if not is_inexact(b):
        return ""
    error = (a - b).abs().max()
    return f", by up to {error:.2g}" if error.isfinite() else ", some NaN or infinite on one side"


def _outline(value: object) -> str:
    if isinstance(value, torch.Tensor):
        shape = (elements(value) if value.is_nested else value).shape
        return f"{str(value.dtype).removeprefix('torch.')}{list(shape)} on {value.device}"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_outline, value))})"
    return repr(value)
