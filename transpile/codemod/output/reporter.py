"""Counts what a run finds, and hands it to an output format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from transpile.codemod.from_report.measured import Left
from transpile.codemod.job import Outcome
from transpile.codemod.output.line_formats import Format, Summary
from transpile.codemod.output.notes import Note, note_on_left, notes_on


class Report:
    """Passes each outcome on as it arrives."""

    def __init__(self, output: Format, *, applied: bool, show_refused: bool) -> None:
        self._output, self._applied, self._show_refused = output, applied, show_refused
        self._notes = Counter[str]()
        self._files = self.changed = self.failed = 0

    def add(self, outcome: Outcome) -> None:
        self.failed += bool(outcome.failure)
        self._files += not outcome.failure
        self.changed += outcome.changed
        self._add(notes_on(outcome, applied=self._applied))

    def add_left(self, breaks: Iterable[Left]) -> None:
        self._add(map(note_on_left, breaks))

    def _add(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self._notes[note.status] += 1
            if note.status != "refused" or self._show_refused:
                self._output.add(note)

    def summarise(self, *, excluded: int, if_empty: str) -> None:
        repairs = self._notes["fixed"] + self._notes["fixable"]
        refused, left = self._notes["refused"], self._notes["left"]
        files = counted(self._files, "file")
        if self.changed:
            verb = "Fixed" if self._applied else "Can fix"
            parts = [f"{verb} {counted(repairs, 'site')} in {self.changed} of {files}"]
        elif self._files:
            parts = [f"Nothing to fix in {files}"]
        else:
            parts = ["Nothing checked" if self.failed or excluded or left else if_empty]
        if refused:
            hint = "" if self._show_refused else " (--show-refused says why)"
            parts.append(f"{counted(refused, 'site')} refused{hint}")
        if left:
            parts.append(f"{counted(left, 'break')} left")
        if excluded:
            parts.append(f"{counted(excluded, 'file')} excluded")
        if self.failed:
            parts.append(f"{counted(self.failed, 'file')} failed")
        counts = {
            "files_checked": self._files,
            "files_with_repairs": self.changed,
            "files_excluded": excluded,
            "files_failed": self.failed,
            "repairs": repairs,
            "refused": refused,
            "left": left,
        }
        self._output.finish(Summary("; ".join(parts) + ".", counts))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
