"""Medians and their spread. Variants are only ever compared within one round."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks import cases
from benchmarks.cases import Case


class Figure(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Figure:
        low, median, high = statistics.quantiles(values, n=4, method="inclusive")
        return cls(median, low, high)

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f}–{self.high:.2f})"


class Row(NamedTuple):
    """One case at one batch size, with what was measured of each variant."""

    case: Case
    size: str
    records: dict[str, dict[str, Any]]

    @property
    def name(self) -> str:
        return f"{self.case.name}, {self.size} batch"

    def speed(self, variant: str, base: str = cases.TORCH) -> Figure | None:
        """How many times as fast as `base` it is. None if either has failed."""
        ours, theirs = (self.records[name].get("times") for name in (variant, base))
        if not ours or not theirs:
            return None
        return Figure.of([other / own for own, other in zip(ours, theirs, strict=True)])

    def hook_cost(self) -> Figure | None:
        """The time in eager mode with the import hook, over that without."""
        ratios = self.records[cases.REWRITTEN].get("ratios")
        return Figure.of(ratios) if ratios else None


def mean_speed(rows: Sequence[Row], variant: str, base: str = cases.TORCH) -> float | None:
    """The geometric mean. None if a row has failed, since leaving it out would flatter."""
    speeds = [row.speed(variant, base) for row in rows]
    medians = [speed.median for speed in speeds if speed]
    return statistics.geometric_mean(medians) if rows and len(medians) == len(rows) else None


def over_torch(records: Mapping[str, Mapping[str, Any]], key: str) -> float | None:
    """Our seconds or bytes, over those of torch.compile. None if either is missing."""
    ours, theirs = (records[variant].get(key) for variant in (cases.OURS, cases.TORCH))
    return ours / theirs if ours is not None and theirs else None


def noise(rows: Sequence[Row]) -> list[float]:
    """For each row, how far apart two processes are that run the same code."""
    speeds = (row.speed(cases.CONTROL) for row in rows)
    return [abs(speed.median - 1) for speed in speeds if speed]
