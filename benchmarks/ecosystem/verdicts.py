"""What a check gives back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    summary: str
    """How much was checked."""
    faults: Sequence[str] = ()
