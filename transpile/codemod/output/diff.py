"""Unified diffs, in bytes so that they apply to files of any encoding and newline style."""

from __future__ import annotations

import difflib
import io
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from transpile.terminal import Style, harmless, paint, quoted

_STYLES = {b"+": Style.GREEN, b"-": Style.RED, b"@": Style.CYAN}
_HEADER_LINES = 2
_WINDOW = 64
_LINES_IN_STEP = 8


def unified_diff(path: Path, old: bytes, new: bytes, *, colour: bool, exact: bool = True) -> bytes:
    """The change, in the form that `patch -p0` and `git apply -p0` take."""
    name = quoted(_as_git_takes_it(path).as_posix())
    if b" " in name:
        name += b"\t"  # Tells patch where the name ends.
    before, after = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    lines = []
    for index, line in enumerate(_lines(name, before, after)):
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


def _lines(name: bytes, before: list[bytes], after: list[bytes]) -> Iterator[bytes]:
    for index, group in enumerate(_Matcher(before, after).get_grouped_opcodes()):
        if index == 0:
            yield from (b"--- %s\n" % name, b"+++ %s\n" % name)
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = group[0], group[-1]
        yield b"@@ -%s +%s @@\n" % (_range(old_start, old_end), _range(new_start, new_end))
        for tag, old_start, old_end, new_start, new_end in group:
            mark = b" " if tag == "equal" else b"-"
            yield from (mark + line for line in before[old_start:old_end])
            yield from (b"+" + line for line in after[new_start:new_end] if tag != "equal")


def _range(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


class _Matcher(difflib.SequenceMatcher[bytes]):
    """Compares only a window at each change, since difflib's time grows with the square."""

    def __init__(self, before: list[bytes], after: list[bytes]) -> None:
        super().__init__(None, [], [])
        self._before, self._after = before, after

    def get_matching_blocks(self) -> list[difflib.Match]:
        before, after = self._before, self._after
        blocks, old, new = [], 0, 0
        while old < len(before) or new < len(after):
            size, most = 0, min(len(before) - old, len(after) - new)
            while size < most and before[old + size] == after[new + size]:
                size += 1
            blocks.append(difflib.Match(old, new, size))
            *inside, (old, new, _) = self._up_to_agreement(old + size, new + size)
            blocks += inside
        return [*(block for block in blocks if block.size), difflib.Match(old, new, 0)]

    def _up_to_agreement(self, old: int, new: int) -> list[difflib.Match]:
        """The last block starts a long run of equal lines, or else marks the end of both."""
        width = _WINDOW
        while True:
            parts = self._before[old : old + width], self._after[new : new + width]
            blocks = []
            for block in difflib.SequenceMatcher(None, *parts).get_matching_blocks():
                blocks.append(difflib.Match(old + block.a, new + block.b, block.size))
                if block.size >= _LINES_IN_STEP:
                    return blocks
            if max(map(len, parts)) < width:
                return blocks
            width *= 2
