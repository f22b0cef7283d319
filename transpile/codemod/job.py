"""The work on one file. Jobs share no state and print nothing, so they can run anywhere."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from transpile.codemod.files import source_io
from transpile.codemod.files.ruff_settings import RuffSettings
from transpile.codemod.notes import Note
from transpile.findings import Finding, Result, RewriteError
from transpile.settings import Settings

if TYPE_CHECKING:
    from transpile.codemod.from_report.measured import Measured

MOVED_IMPORT = "vendored-in", "the runtime can be imported from the project's own copy"
"""The name and message of a finding that comes from a setting, and from no rule."""


@dataclass(frozen=True)
class Outcome:
    """What became of a file. After an error `new` equals `old`."""

    path: Path
    old: bytes = b""
    new: bytes = b""
    notes: tuple[Note, ...] = ()

    @classmethod
    def of_error(cls, path: Path, cause: str) -> Outcome:
        return cls(path, notes=(Note("error", path, cause),))

    @property
    def changed(self) -> bool:
        return self.new != self.old

    @property
    def failed(self) -> bool:
        return any(note.status == "error" for note in self.notes)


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
            text, encoding = source_io.decode(old)
            rewrite = self._rewrite_notebook if source_io.is_notebook(self.path) else self.rewrite
            code, notes = rewrite(text)
            new = old if code == text else source_io.encode(code, encoding, text, old)
            return Outcome(self.path, old, new, tuple(notes))
        except RewriteError as error:
            place = error.line, error.column, getattr(error, "cell", None)
            note = Note("error", self.path, error.cause, *place)
        except Exception as error:  # A fault in one rule, on one file, must not end the run.
            note = Note("error", self.path, f"internal error, please report it: {error!r}")
        return Outcome(self.path, old, old, (note,))

    def _rewrite_notebook(self, text: str) -> tuple[str, list[Note]]:
        from transpile.codemod.files.notebook import Notebook

        notebook = Notebook(text)
        if not any("torch" in source for source in notebook.sources.values()):
            return text, []
        from transpile.codemod.files.cells import CellError, Joined

        joined = Joined(notebook.sources)
        try:
            code, notes = replace(self, keep=(*self.keep, *joined.kept())).rewrite(joined.source)
        except RewriteError as error:
            raise CellError(error, *joined.place(error.line)) from None
        places = ((note, *joined.place(note.line)) for note in notes if note.line)
        notes = [replace(note, cell=cell, line=line) for note, cell, line in places]
        return notebook.with_sources(joined.changed_cells(code)), notes

    def rewrite(self, source: str) -> tuple[str, list[Note]]:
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
        return code, [*(Note.on(self.path, finding) for finding in findings), *left]

    def _result(self, source: str) -> tuple[Result, list[Note]]:
        from transpile.analysis.evidence import Guessed
        from transpile.engine.module import rewrite_module
        from transpile.engine.registry import select_rules

        settings = select_rules(self.ignore, self.enable), self.plain, self.line_length, self.keep
        if self.measured is None:
            return rewrite_module(source, *settings, Guessed(self.lists_skipped)), []
        from transpile.codemod.from_report.located import Located

        located = Located(source, self.measured, self.plain)
        result = rewrite_module(source, *settings, located.evidence)
        left = located.left(result.findings, self.keep)
        return result, [Note("left", self.path, reason, line) for line, reason in left]


def _moved_import(old: str, new: str) -> Finding:
    lines = re.split(r"\r\n|\r|\n", os.path.commonprefix([old, new]))
    column = len(lines[-1]) - len(lines[-1].lstrip()) + 1
    return Finding(len(lines), column, *MOVED_IMPORT, fixed=True)


def unreadable(path: Path, error: OSError) -> Outcome:
    """The outcome for a file or directory that cannot be opened."""
    return Outcome.of_error(path, f"cannot read: {error.strerror}")
