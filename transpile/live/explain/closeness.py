"""Whether two values are the same within rounding."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

import torch

from transpile.live.explain.runs import Kind

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2}
_COARSEST = 5e-2
_PRINTED = 1e-3
"""torch prints four decimals."""
_SAMPLE = 4096
_NUMBER = re.compile(r"(-?\d+\.\d*(?:e[-+]?\d+)?)")


def tolerance_of(dtypes: Iterable[torch.dtype]) -> float:
    """The relative error that the coarsest of `dtypes` is allowed."""
    real = (dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)
    return max((_TOLERANCES.get(dtype, _COARSEST) for dtype in real), default=0.0)


def scale_of(tensor: torch.Tensor) -> float:
    """A usual size of its elements. The largest would be that of a mask's fill value."""
    if not tolerance_of([tensor.dtype]) or tensor.is_meta:
        return 0.0
    flat = _elements(tensor).flatten()
    sizes = flat[:: max(len(flat) // _SAMPLE, 1)].abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    return 4 * float(sizes.kthvalue(len(sizes) // 4 + 1).values) if len(sizes) else 0.0


def difference(expected: Any, found: Any, coarsest: float = 0.0, scale: float = 0.0) -> str:
    """How `found` differs, or nothing.

    `coarsest` is the tolerance of the arithmetic that led to it, and `scale` the size of the
    numbers that it may be the difference of.
    """
    if isinstance(expected, torch.Tensor) and isinstance(found, torch.Tensor):
        return _between_tensors(expected, found, coarsest, scale)
    if type(expected) is type(found):
        if isinstance(expected, float):
            if _is_close(expected, found, max(coarsest, _TOLERANCES[torch.float32]), 1e-7):
                return ""
        elif expected == found:
            return ""
    return f"is {_describe(found)}, not {_describe(expected)}"


def is_same_text(expected: str, found: str) -> bool:
    """Apart from the last digits of numbers, and the spaces that line them up."""
    ours, theirs = (
        ["".join(piece.split()) for piece in _NUMBER.split(text)] for text in (expected, found)
    )
    return ours[::2] == theirs[::2] and all(
        _is_close(float(a), float(b), _PRINTED, 2e-4)
        for a, b in zip(ours[1::2], theirs[1::2], strict=True)
    )


def _is_close(a: float, b: float, relative: float, absolute: float) -> bool:
    return math.isclose(a, b, rel_tol=relative, abs_tol=absolute) or (a != a and b != b)


def _between_tensors(
    expected: torch.Tensor, found: torch.Tensor, coarsest: float, scale: float
) -> str:
    if expected is found:
        return ""
    if expected.dtype != found.dtype:
        return f"is {found.dtype}, not {expected.dtype}"
    a, b = _elements(expected), _elements(found)
    if a.shape != b.shape:
        return f"has shape {tuple(b.shape)}, not {tuple(a.shape)}"
    if a.is_meta or b.is_meta:
        return ""
    if tolerance := tolerance_of([expected.dtype]):
        tolerance = max(tolerance, coarsest)
        floor = tolerance * max(scale_of(a), scale, 1e-3)
        is_off = ~torch.isclose(b, a, rtol=tolerance, atol=floor, equal_nan=True)
    else:
        is_off = a != b
    if not is_off.any():
        return ""
    where = f"in {int(is_off.sum())} of {a.numel()} elements"
    if not tolerance:
        return f"differs {where}"
    errors = (a - b).abs()[is_off]
    if not errors.isfinite().all():
        return f"differs {where}, some of them NaN or infinite on one side"
    return f"differs {where}, by up to {float(errors.max()):.2g}"


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    """As a dense tensor of a dtype that every operator takes."""
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _describe(value: Any) -> str:
    if isinstance(value, Kind):
        return value.name
    text = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
