"""Counts what a run finds, and hands it to an output format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from transpile.codemod.job import Outcome
from transpile.codemod.notes import Note
from transpile.codemod.output.line_formats import print_annotation, print_error, print_finding
from transpile.terminal import Style, print_line


class Report:
    """Prints each note as it arrives or, in JSON and SARIF, all of them at the end."""

    def __init__(self, format: str, stream: TextIO, *, applied: bool, show_refused: bool) -> None:
        self._format, self._stream = format, stream
        self._applied, self._show_refused = applied, show_refused
        self._notes = Counter[str]()
        self._shown: list[Note] = []
        self._advised: set[tuple[Path, str]] = set()
        self._files = self.changed = self.failed = 0

    def add(self, outcome: Outcome) -> None:
        self.failed += outcome.failed
        self._files += not outcome.failed
        self.changed += outcome.changed
        self.add_notes(outcome.notes)

    def add_notes(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self._notes[note.status] += 1
            if note.status != "refused" or self._show_refused:
                is_fixed = note.is_repair and self._applied
                self._show(replace(note, status="fixed") if is_fixed else note)

    def _show(self, note: Note) -> None:
        self._shown.append(note)
        if self._format == "github":
            print_annotation(self._stream, note)
        elif note.status == "error":  # Also beside a document, which usually goes to a file.
            print_error(note)
        elif self._format == "text":
            is_repeated = (note.path, note.advice) in self._advised
            self._advised.add((note.path, note.advice))
            print_finding(self._stream, replace(note, advice="") if is_repeated else note)

    def summarise(self, *, excluded: int, if_empty: str) -> None:
        repairs, refused, left = self._notes["fixable"], self._notes["refused"], self._notes["left"]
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
        if self._format in ("text", "github"):
            style = Style.BOLD if self._format == "text" else None
            print_line(self._stream, ("; ".join(parts) + ".", style))
            return
        from transpile.codemod.output.json_formats import as_json, as_sarif

        counts = {
            "files_checked": self._files,
            "files_with_repairs": self.changed,
            "files_excluded": excluded,
            "files_failed": self.failed,
            "repairs": repairs,
            "refused": refused,
            "left": left,
        }
        document = as_json(self._shown, counts) if self._format == "json" else as_sarif(self._shown)
        print(document, file=self._stream, flush=True)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
