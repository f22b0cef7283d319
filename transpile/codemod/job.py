"""The work on one file. Jobs share no state and print nothing, so they can run anywhere."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from transpile.codemod.files import source_io
from transpile.codemod.files.ruff_settings import RuffSettings
from transpile.codemod.from_report.measured import Left, Measured
from transpile.findings import Finding, Result, RewriteError
from transpile.settings import Settings

MOVED_IMPORT = "vendored-in", "the runtime can be imported from the project's own copy"
"""The name and message of a finding that comes from a setting, and from no rule."""


@dataclass(frozen=True)
class Failure:
    """Why a file was left unchanged."""

    cause: str
    position: tuple[int, int] | None = None
    cell: int | None = None


@dataclass(frozen=True)
class Outcome:
    """What became of a file. After a failure `new` equals `old`."""

    path: Path
    old: bytes = b""
    new: bytes = b""
    findings: tuple[Finding, ...] = ()
    left: tuple[Left, ...] = ()
    failure: Failure | None = None
    cells: tuple[int, ...] = ()
    """In a notebook, the cell of each finding. Its line then counts from the top of that cell."""

    @property
    def changed(self) -> bool:
        return self.new != self.old

    def without_skipped(self) -> Outcome:
        kept = [not finding.is_skipped for finding in self.findings]
        findings, cells = compress(self.findings, kept), compress(self.cells, kept)
        return replace(self, findings=tuple(findings), cells=tuple(cells))


class Rewritten(NamedTuple):
    code: str
    findings: tuple[Finding, ...]
    left: tuple[Left, ...]


@dataclass(frozen=True)
class Job:
    """A file, and how to rewrite it."""

    path: Path
    plain: bool
    line_length: int | None
    ignore: tuple[str, ...]
    keep: tuple[str, ...]
    enable: tuple[str, ...] = ()
    measured: Measured | None = None
    """If given, only these breaks are repaired."""
    vendored_in: str | None = None
    is_linted: bool = False
    """Whether the project's ruff would report the lambdas of a repair in a loop (B023)."""
    lists_skipped: bool = False
    """Whether to analyse even the functions that seem never to be compiled, for their findings."""

    @classmethod
    def under(
        cls, settings: Settings, path: Path, scripted: Iterable[str], ruff: RuffSettings
    ) -> Job:
        """`scripted` names the functions that TorchScript or Triton may compile."""
        return cls(
            path,
            plain=settings.plain,
            line_length=settings.line_length,
            ignore=settings.ignore,
            keep=(*settings.kept(path), *sorted(scripted)),
            enable=settings.enable,
            vendored_in=settings.vendored_in,
            is_linted=ruff.reports_closures(path),
        )

    def run(self) -> Outcome:
        """Reads and rewrites the file. It is for the caller to store the result."""
        try:
            return self.run_on(self.path.read_bytes())
        except OSError as error:
            return unreadable(self.path, error)

    def run_on(self, old: bytes) -> Outcome:
        """Rewrites `old` as the contents of the file."""
        try:
            return self._notebook(old) if source_io.is_notebook(self.path) else self._module(old)
        except RewriteError as error:
            failure = Failure(error.cause, (error.line, error.column), getattr(error, "cell", None))
        except Exception as error:  # A fault in one rule, on one file, must not end the run.
            failure = Failure(f"internal error, please report it: {error!r}")
        return Outcome(self.path, old, old, failure=failure)

    def _module(self, old: bytes) -> Outcome:
        source, encoding = source_io.decode(old)
        code, findings, left = self.rewrite(source)
        new = old if code == source else source_io.encode(code, encoding, source, old)
        return Outcome(self.path, old, new, findings, left)

    def _notebook(self, old: bytes) -> Outcome:
        from transpile.codemod.files.notebook import Notebook

        text, encoding = source_io.decode(old)
        notebook = Notebook(text)
        if not any("torch" in source for source in notebook.sources.values()):
            return Outcome(self.path, old, old)
        from transpile.codemod.files.cells import CellError, Joined

        joined = Joined(notebook.sources)
        try:
            job = replace(self, keep=(*self.keep, *joined.kept()))
            code, found, _ = job.rewrite(joined.source)
        except RewriteError as error:
            raise CellError(error, *joined.place(error.line)) from None
        changed = joined.changed_cells(code)
        new = old
        if changed:
            new = source_io.encode(notebook.with_sources(changed), encoding, text, old)
        findings = tuple(replace(f, line=joined.place(f.line)[1]) for f in found)
        cells = tuple(joined.place(finding.line)[0] for finding in found)
        return Outcome(self.path, old, new, findings, cells=cells)

    def rewrite(self, source: str) -> Rewritten:
        # A run that the cache answers makes jobs too, and must not wait for the engine to load.
        from transpile.engine.closures import with_closures_allowed
        from transpile.engine.vendored import check_copy, importing_copy

        result, left = self._result(source)
        code, findings = importing_copy(result.code, self.vendored_in), result.findings
        if code != source:
            check_copy(code, self.vendored_in, self.path)
        if self.is_linted and self.line_length and result.code != source:
            code = with_closures_allowed(code)
        if result.code == source != code:  # Or `check` would fail without naming the file.
            findings = tuple(sorted((*findings, _moved_import(source, code))))
        return Rewritten(code, findings, left)

    def _result(self, source: str) -> tuple[Result, tuple[Left, ...]]:
        from transpile.analysis.evidence import Guessed
        from transpile.engine.module import rewrite_module
        from transpile.engine.registry import select_rules

        settings = select_rules(self.ignore, self.enable), self.plain, self.line_length, self.keep
        if self.measured is None:
            return rewrite_module(source, *settings, Guessed(self.lists_skipped)), ()
        from transpile.codemod.from_report.located import Located

        located = Located(self.path, source, self.measured, self.plain)
        result = rewrite_module(source, *settings, located.evidence)
        return result, located.left(result.findings, self.keep)


def _moved_import(old: str, new: str) -> Finding:
    lines = re.split(r"\r\n|\r|\n", os.path.commonprefix([old, new]))
    column = len(lines[-1]) - len(lines[-1].lstrip()) + 1
    return Finding(len(lines), column, *MOVED_IMPORT, fixed=True)


def unreadable(path: Path, error: OSError) -> Outcome:
    """The outcome for a file or directory that cannot be opened."""
    return Outcome(path, failure=Failure(f"cannot read: {error.strerror}"))
