"""Whether the figures meet the project's targets. A variant that has failed meets none."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks import cases, figures
from benchmarks.figures import Figure, Row

LEAST_GAIN = 1.3
MOST_BEHIND_HAND = 0.05
MOST_BEHIND_TORCH = 0.03
MOST_IN_EAGER = 0.02
MOST_MICROSECONDS = 2


class Verdict(NamedTuple):
    target: str
    is_met: bool
    evidence: str

    def __str__(self) -> str:
        return f"{'MET' if self.is_met else 'NOT MET'}: {self.target}. {self.evidence}"


def gain(rows: Sequence[Row]) -> Verdict:
    mean = figures.mean_speed([row for row in rows if row.size == "small"], cases.OURS)
    return Verdict(
        f"At small batch, at least {LEAST_GAIN} times as fast as torch.compile",
        mean is not None and mean >= LEAST_GAIN,
        "A variant failed." if mean is None else f"The geometric mean is {mean:.3f}.",
    )


def near_hand(rows: Sequence[Row]) -> Verdict:
    target = f"Within {MOST_BEHIND_HAND:.0%} of the repair by hand"
    return at_most(
        target, {r.name: r.speed(cases.HAND, cases.OURS) for r in rows}, MOST_BEHIND_HAND
    )


def never_slower(rows: Sequence[Row]) -> Verdict:
    target = f"Nowhere more than {MOST_BEHIND_TORCH:.0%} slower than torch.compile"
    return at_most(
        target, {r.name: r.speed(cases.TORCH, cases.OURS) for r in rows}, MOST_BEHIND_TORCH
    )


def eager_models(rows: Sequence[Row]) -> Verdict:
    target = f"In eager mode, a rewritten model is at most {MOST_IN_EAGER:.0%} slower"
    return at_most(target, {row.name: row.hook_cost() for row in rows}, MOST_IN_EAGER)


def eager_sites(added: Mapping[str, Sequence[float]]) -> Verdict:
    medians = {name: statistics.median(values) for name, values in added.items()}
    worst = max(medians, key=medians.__getitem__)
    over = [name for name in medians if medians[name] > MOST_MICROSECONDS]
    return Verdict(
        f"In eager mode, a rewritten site adds at most {MOST_MICROSECONDS} µs",
        not over,
        "; ".join(f"{name}: {medians[name]:.2f} µs" for name in over or [worst]),
    )


def disk_cache(rows: Sequence[Row]) -> Verdict:
    """At small batch, each case was compiled before by the process that measured its cold start."""
    small = [row for row in rows if row.size == "small"]
    missed = [row.case.name for row in small if not _only_hits(row.records[cases.OURS])]
    return Verdict(
        "A second process finds every graph in the disk cache",
        not missed,
        f"Not for {'; '.join(missed)}" if missed else f"It does in all {len(small)} cases.",
    )


def _only_hits(record: Mapping[str, object]) -> bool:
    lookups = record.get("cache")
    if "error" in record or not isinstance(lookups, dict):
        return False
    return lookups["hit"] > 0 and not lookups["miss"] and not lookups["bypass"]


def at_most(target: str, slower: Mapping[str, Figure | None], most: float) -> Verdict:
    """`slower` has each row's time over that of what it is compared with."""
    failed = [f"{name}: a variant failed" for name, ratio in slower.items() if not ratio]
    extra = {name: ratio.median - 1 for name, ratio in slower.items() if ratio}
    misses = failed + [f"{name}: {extra[name]:+.1%}" for name in extra if extra[name] > most]
    if misses:
        evidence = f"It holds in {len(slower) - len(misses)} of {len(slower)} rows. Not for:"
        return Verdict(target, False, "\n    ".join([evidence, *misses]))
    return Verdict(target, True, f"The worst of {len(slower)} rows is {max(extra.values()):+.1%}.")
