"""Names source files in a way that holds in another checkout and on another machine."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass
from pathlib import Path

from transpile.live.files import installed_in, is_installed
from transpile.saved_report import project_of


@dataclass(frozen=True, order=True)
class Place:
    file: str
    """Relative to the project or, if `installed`, to the folder that holds its package."""
    line: int
    installed: bool
    source: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Project:
    """The tree around `file`, or around the working directory if that is no file of the user's."""

    def __init__(self, file: str | None) -> None:
        here = Path(os.path.realpath(Path.cwd()))
        if file is None or is_installed(file) or not os.path.isfile(file):
            self.root = project_of(here) or here
        else:
            folder = Path(os.path.realpath(file)).parent
            self.root = project_of(folder) or (here if folder.is_relative_to(here) else folder)

    def place(self, file: str, line: int) -> Place:
        line = max(line, 1)
        linecache.checkcache(file)
        source = linecache.getline(file, line).strip()
        if not os.path.isfile(file):  # Typed at a prompt, or made by `exec`.
            return Place(
                file if file.startswith("<") else f"<{Path(file).name}>", line, False, source
            )
        if home := installed_in(file):
            return Place(relative(Path(file), home), line, True, source)
        return Place(relative(Path(os.path.realpath(file)), self.root), line, False, source)


def relative(path: Path, start: Path) -> str:
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:  # They are on different drives.
        return path.as_posix()
