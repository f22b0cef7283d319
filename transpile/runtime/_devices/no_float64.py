"""Traced floats on a device without float64, such as MPS. They are carried in float32.

Such a float can be chosen, compared and given to a tensor operation, which would have converted it
to float32 anyway. Python's arithmetic needs float64, so that gives the break back.
"""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Callable

import torch

from transpile.runtime._private.terms import Term
from transpile.runtime._refusal import Refusal

DIGITS = 24
_WITH_FLOAT64 = ("cpu", "cuda", "meta")
"""Others lack it (mps), or have it on some models only (xpu)."""


def has_float64(device: torch.device) -> bool:
    return device.type in _WITH_FLOAT64


def refusal(device: torch.device) -> Refusal:
    return Refusal(
        f"this use of a Python number needs float64, which {device.type} may not have; "
        "reading the number costs a host-device sync"
    )


def rounded(value: float) -> float:
    """To the nearest float32."""
    return ctypes.c_float(value).value


def holds(value: float) -> bool:
    return math.isnan(value) or rounded(value) == value


def compare(function: Callable[..., Term], carrier: Term, constant: float) -> Term:
    """No float32 lies between `constant` and the nearest, so only a tie with that can differ."""
    nearest = rounded(constant)
    result = function(carrier, nearest)
    if holds(constant):
        return result
    tie = carrier == nearest
    return operator.or_(result, tie) if function(nearest, constant) else result & ~tie
