"""Asks the installed torch about the operators whose results differ between its releases."""

from __future__ import annotations

import torch


def skips_bounds_beyond_dtype() -> bool:
    """Whether `clamp(-1)` leaves uint8 alone. Otherwise -1 stands for 255."""
    return not torch.zeros((), dtype=torch.uint8, device="cpu").clamp(-1)


def gives_negative_zero_an_angle() -> bool:
    return bool(torch.tensor(-0.0, dtype=torch.float32, device="cpu").angle())
