"""Groups the graph breaks of a saved report by file."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from transpile.codemod.files.discovery import Tree

if TYPE_CHECKING:
    from transpile.saved_report import SavedSite


@dataclass(frozen=True, order=True)
class Left:
    """A break of the report that no rule was asked about."""

    path: Path
    line: int
    reason: str


@dataclass(frozen=True)
class Measured:
    """The breaks that a report saw in one file."""

    sites: tuple[SavedSite, ...]
    is_newer: bool
    """Whether the file was written after the report."""
    kept: frozenset[SavedSite]
    """Those that no repair removed in the measured run."""


def sort_out(report: Path, tree: Tree) -> tuple[dict[Path, Measured], list[Left]]:
    """The breaks in each file of `tree`, and those elsewhere. Raises ReportError."""
    from transpile.saved_report import broken_sites, saved_breaks  # Most runs have no report.

    by_file: dict[Path, list[SavedSite]] = defaultdict(list)
    for site in broken_sites(report):
        by_file[site.path].append(site)
    kept = {
        (b.function, b.source, b.observation) for b in saved_breaks(report) if b.status == "kept"
    }
    measured = {
        path: Measured(
            tuple(sites),
            _written_at(path) > _written_at(report),
            frozenset(s for s in sites if (s.function, s.source, s.observation) in kept),
        )
        for path in tree.files
        if (sites := by_file.pop(Path(os.path.realpath(path)), None))
    }
    excluded = {Path(os.path.realpath(path)) for path in tree.excluded}
    left = {
        Left(_spelt(site.path), site.observation.line, _why_not(site, excluded))
        for sites in by_file.values()
        for site in sites
    }
    return measured, sorted(left)


def _written_at(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:  # The file is reported when its job reads it.
        return 0


def _spelt(path: Path) -> Path:
    here = Path(os.path.realpath("."))
    return path.relative_to(here) if path.is_relative_to(here) else path


def _why_not(site: SavedSite, excluded: Collection[Path]) -> str:
    if site.path in excluded:
        return "the `exclude` setting matches the file"
    if site.installed:
        return "the file is in an installed package; `transpile.compile` repairs those in memory"
    if not os.path.isfile(site.path):
        return "the file no longer exists"
    return "the file is not among those searched; name it as a PATH"
