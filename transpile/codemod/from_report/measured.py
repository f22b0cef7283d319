"""Groups the graph breaks of a saved report by file."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from transpile.codemod.files.discovery import Tree
from transpile.codemod.notes import Note
from transpile.saved_report import SavedBreak, breaks_by_file


@dataclass(frozen=True)
class Measured:
    """The breaks that a report saw in one file."""

    sites: tuple[SavedBreak, ...]
    is_newer: bool
    """Whether the file was written after the report."""


def sort_out(report: Path, tree: Tree) -> tuple[dict[Path, Measured], list[Note]]:
    """The breaks in each file of `tree`, and those elsewhere."""
    by_file = breaks_by_file(report)
    measured = {
        path: Measured(tuple(sites), _written_at(path) > _written_at(report))
        for path in tree.files
        if (sites := by_file.pop(Path(os.path.realpath(path)), None))
    }
    excluded = {Path(os.path.realpath(path)) for path in tree.excluded}
    left = {
        (_spelt(path), site.observation.line, _why_not(path, site, excluded))
        for path, sites in by_file.items()
        for site in sites
    }
    return measured, [Note("left", path, reason, line) for path, line, reason in sorted(left)]


def _written_at(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:  # The file is reported when its job reads it.
        return 0


def _spelt(path: Path) -> Path:
    here = Path(os.path.realpath("."))
    return path.relative_to(here) if path.is_relative_to(here) else path


def _why_not(path: Path, site: SavedBreak, excluded: Collection[Path]) -> str:
    if path in excluded:
        return "the `exclude` setting matches the file"
    if site.installed:
        return "the file is in an installed package; `transpile.compile` repairs those in memory"
    if not os.path.isfile(path):
        return "the file no longer exists"
    return "the file is not among those searched; name it as a PATH"
