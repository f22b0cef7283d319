"""What `explain` returns."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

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
    if path is not None:
        _write(Path(path), text.encode("utf-8", "backslashreplace"))
    return text


def _write(path: Path, data: bytes) -> None:
    """In one step, so that a baseline is never half written."""
    if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".transpile-{secrets.token_hex(8)}")
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        temporary.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
