"""The output formats that print a line for each note: text, and GitHub's workflow commands."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, TextIO

from transpile.codemod.output.notes import Note
from transpile.terminal import Style, escape, print_encodable, print_line


class Summary(NamedTuple):
    text: str
    counts: Mapping[str, int]


class Format(Protocol):
    def add(self, note: Note) -> None: ...

    def finish(self, summary: Summary) -> None: ...


class Text:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._advised: set[tuple[Path, str]] = set()

    def add(self, note: Note) -> None:
        place = note.place, Style.BOLD
        if note.status == "error":
            print_error(note)
        elif note.rule is None:
            print_line(self._stream, place, ("left:", Style.YELLOW), (note.message, None))
        else:
            rule = note.rule, Style.CYAN if note.is_repair else Style.YELLOW
            message = note.message if note.is_repair else f"refused: {note.message}"
            print_line(self._stream, place, rule, (message, None))
        if note.advice and (note.path, note.advice) not in self._advised:  # Once in a file.
            self._advised.add((note.path, note.advice))
            print_line(self._stream, ("    by hand:", Style.GREEN), (note.advice, None))

    def finish(self, summary: Summary) -> None:
        print_line(self._stream, (summary.text, Style.BOLD))


def print_error(note: Note) -> None:
    print_line(sys.stderr, (note.place, Style.BOLD), ("error", Style.RED), (note.message, None))


class GitHub:
    """Annotations for GitHub Actions."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def add(self, note: Note) -> None:
        level = "error" if note.status == "error" else "warning" if note.is_repair else "notice"
        properties: dict[str, object] = {
            "title": f"transpile ({note.rule or note.status})",
            "file": in_repository(note.path).as_posix(),
        }
        if note.cell is None:  # A line of a cell is not that line of the file.
            properties |= {"line": note.line, "col": note.column}
        listed = ",".join(
            f"{name}={_data(str(value)).replace(':', '%3A').replace(',', '%2C')}"
            for name, value in properties.items()
            if value is not None
        )
        # The log shows only the message, so that repeats the place.
        print_encodable(self._stream, f"::{level} {listed}::{_data(f'{note.place} {note.prose}')}")

    def finish(self, summary: Summary) -> None:
        print_line(self._stream, (summary.text, None))


def _data(text: str) -> str:
    return escape(text).replace("%", "%25")


def in_repository(path: Path) -> Path:
    """From the top of the git repository around the working directory, as code hosts expect."""
    here, absolute = Path.cwd(), Path(os.path.abspath(path))
    top = next((top for top in (here, *here.parents) if os.path.exists(top / ".git")), here)
    return absolute.relative_to(top) if absolute.is_relative_to(top) else absolute
