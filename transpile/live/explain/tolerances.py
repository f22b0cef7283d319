"""How far a compiled run's values and printed numbers may lie from those of eager mode."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

import torch

from transpile.closeness import ROUNDING, elements, is_inexact, mismatch

_PRINTED = 1e-3
"""torch prints four decimals."""
_SAMPLE = 4096
_NUMBER = re.compile(r"(-?\d+\.\d*(?:e[-+]?\d+)?)")


def tolerance_of(dtypes: Iterable[torch.dtype]) -> float:
    """The relative error that the coarsest of `dtypes` is allowed."""
    real = (dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)
    return max((ROUNDING.get(dtype, ROUNDING[torch.bfloat16]) for dtype in real), default=0.0)


def scale_of(tensor: torch.Tensor) -> float:
    """A usual size of its elements. The largest would be that of a mask's fill value."""
    if not is_inexact(tensor) or tensor.is_meta:
        return 0.0
    flat = elements(tensor).flatten()
    sizes = flat[:: max(len(flat) // _SAMPLE, 1)].abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    return 4 * float(sizes.kthvalue(len(sizes) // 4 + 1).values) if len(sizes) else 0.0


def difference(expected: Any, found: Any, coarsest: float = 0.0, scale: float = 0.0) -> str:
    """How `found` differs, or nothing.

    `coarsest` is the tolerance of the arithmetic that led to it, and `scale` the size of the
    numbers that it may be the difference of.
    """

    def tolerance(tensor: torch.Tensor) -> tuple[float, float]:
        rtol = max(tolerance_of([tensor.dtype]), coarsest)
        return rtol, rtol * max(scale_of(tensor), scale, 1e-3)

    is_float = isinstance(expected, float) and type(found) is type(expected)
    if is_float and _is_close(expected, found, max(coarsest, ROUNDING[torch.float32]), 1e-7):
        return ""
    if not (how := mismatch(found, expected, tolerance)):
        return ""
    if how.extent:
        return f"differs {how.extent}"
    return f"is {_shortened(how.actual)}, not {_shortened(how.expected)}"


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


def _shortened(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."
