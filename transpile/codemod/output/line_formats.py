"""The output formats that print a line for each note: text, and GitHub's workflow commands."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TextIO

from transpile.codemod.notes import Note
from transpile.terminal import Style, escape, print_encodable, print_line


def print_finding(stream: TextIO, note: Note) -> None:
    label = note.rule or "left:", Style.CYAN if note.is_repair else Style.YELLOW
    message = f"refused: {note.message}" if note.status == "refused" else note.message
    print_line(stream, (note.place, Style.BOLD), label, (message, None))
    if note.advice:
        print_line(stream, ("    by hand:", Style.GREEN), (note.advice, None))


def print_error(note: Note) -> None:
    print_line(sys.stderr, (note.place, Style.BOLD), ("error", Style.RED), (note.message, None))


def print_annotation(stream: TextIO, note: Note) -> None:
    """For GitHub Actions."""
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
    print_encodable(stream, f"::{level} {listed}::{_data(f'{note.place} {note.prose}')}")


def _data(text: str) -> str:
    return escape(text).replace("%", "%25")


def in_repository(path: Path) -> Path:
    """From the top of the git repository around the working directory, as code hosts expect."""
    here, absolute = Path.cwd(), Path(os.path.abspath(path))
    top = next((top for top in (here, *here.parents) if os.path.exists(top / ".git")), here)
    return absolute.relative_to(top) if absolute.is_relative_to(top) else absolute
