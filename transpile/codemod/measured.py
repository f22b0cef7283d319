"""`--from`: takes the sites to rewrite from a report of `explain`."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from transpile.analysis.torchscript import may_script, scripted_names
from transpile.codemod.discovery import Tree
from transpile.codemod.relocation import Relocator, all_functions
from transpile.engine.focus import findings_at
from transpile.engine.module import BOM, parse_module
from transpile.engine.survey import is_listed
from transpile.engine.text import Text
from transpile.findings import Finding
from transpile.observations import Observation
from transpile.saved_report import SavedSite, broken_sites, saved_breaks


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
    except OSError:  # The file is reported when its own turn comes.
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


class Located:
    """The breaks of one file, at the lines that they have now. Raises RewriteError."""

    def __init__(self, path: Path, source: str, measured: Measured, plain: bool) -> None:
        self._path, self._text = path, Text(source.removeprefix(BOM))
        self._tree = parse_module(self._text.source)
        self.observed: list[Observation] = []
        self._lost: list[Left] = []
        relocator = Relocator(self._text, self._tree, measured.sites)
        for site in measured.sites:
            found = relocator.find(site, measured.is_newer)
            if isinstance(found, str):
                self._lost.append(Left(path, site.observation.line, found))
            elif plain and site in measured.kept:
                reason = "the run found no exact repair, so a plain one would not be safe"
                self._lost.append(Left(path, found, reason))
            else:
                self.observed.append(replace(site.observation, line=found))

    def left(self, findings: Sequence[Finding], keep: Collection[str]) -> tuple[Left, ...]:
        """The breaks that `findings` do not account for."""
        return tuple(sorted({*self._lost, *self._unanswered(findings, keep)}))

    def _unanswered(self, findings: Sequence[Finding], keep: Collection[str]) -> Iterator[Left]:
        functions = list(all_functions(self._tree.body))
        scripted = scripted_names(self._tree) if may_script(self._text.source) else ()
        for line in {seen.line for seen in self.observed}:
            around = [function for function in functions if line in function.lines]
            if not around:
                yield Left(self._path, line, "only code inside a `def` is rewritten")
            elif is_listed(around[-1].name, [*keep, *scripted]):
                yield Left(self._path, line, "TorchScript, Triton or `keep` reaches the function")
            elif not findings_at(around[0].node, line, findings):
                yield Left(self._path, line, "no rule that is on here repairs this break")
