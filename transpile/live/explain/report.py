"""What `explain` returns."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from transpile.atomic_write import write_atomically
from transpile.live.explain.html_page import page
from transpile.live.explain.json_format import document
from transpile.live.explain.places import relative
from transpile.live.explain.results import Explanation
from transpile.live.explain.table import table
from transpile.terminal import width_of


class Report:
    """Printing it gives the table."""

    def __init__(self, models: Sequence[Explanation], root: Path) -> None:
        self._models, self._root = models, root

    def __repr__(self) -> str:
        return table(self._models, width_of(sys.stdout), colour=False)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as JSON, which is also written to `path` if one is given."""
        root = "." if path is None else relative(self._root, Path(os.path.realpath(path)).parent)
        return _saved(json.dumps(document(self._models, root), indent=2) + "\n", path)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as one page that needs no other file, also written to `path` if given."""
        return _saved(page(self._models), path)


def _saved(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is None:
        return text
    file, data = Path(path), text.encode("utf-8", "backslashreplace")
    try:
        if file.exists() and not file.is_file():  # such as a pipe, which must not be replaced
            file.write_bytes(data)
        else:
            write_atomically(file, data)
    except OSError as error:  # It would name the temporary file.
        raise type(error)(error.errno, error.strerror, str(path)) from None
    return text
