"""Unified diffs, in bytes so that they apply to files of any encoding and newline style."""

from __future__ import annotations

import difflib
import io
import os
from contextlib import suppress
from pathlib import Path

from transpile.terminal import Style, harmless, paint, quoted

_STYLES = {b"+": Style.GREEN, b"-": Style.RED, b"@": Style.CYAN}
_HEADER_LINES = 2


def unified_diff(path: Path, old: bytes, new: bytes, *, colour: bool, exact: bool = True) -> bytes:
    """The change, in the form that `patch -p0` and `git apply -p0` take."""
    name = quoted(_as_git_takes_it(path).as_posix())
    if b" " in name:
        name += b"\t"  # Tells patch where the name ends.
    before, after = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    lines = []
    for index, line in enumerate(
        difflib.diff_bytes(difflib.unified_diff, before, after, name, name)
    ):
        text = (line if exact else harmless(line)).removesuffix(b"\n")
        if colour:
            style = Style.BOLD if index < _HEADER_LINES else _STYLES.get(line[:1])
            text = paint(text.decode("latin-1"), style).encode("latin-1")
        lines.append(text + b"\n")
        if not line.endswith(b"\n"):
            lines.append(b"\\ No newline at end of file\n")
    return b"".join(lines)


def _as_git_takes_it(path: Path) -> Path:
    """git patches no file through a link, an absolute path or `..`."""
    with suppress(OSError, ValueError):  # Outside the working directory, no name would do.
        return Path(os.path.realpath(path)).relative_to(os.path.realpath(os.curdir))
    return path
