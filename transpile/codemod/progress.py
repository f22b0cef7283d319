"""The progress bar of `check` and `fix`."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TextIO

from transpile.terminal import is_terminal

_BAR_WIDTH = 30


class Progress:
    """One line that redraws itself. It writes nothing unless `stream` is a terminal."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream if stream and is_terminal(stream) else None
        self._is_shown = False

    def say(self, text: str) -> None:
        if self._stream:
            self._draw(self._stream, text[: _width(self._stream) - 1])  # A wrapped line would stay.

    def count(self, done: int, total: int) -> None:
        if self._stream:
            figures = f" {done}/{total} files"
            width = max(0, min(_BAR_WIDTH, _width(self._stream) - len(figures) - 3))
            self.say(f"[{'#' * (width * done // total):-<{width}}]{figures}")

    def clear(self) -> None:
        """Makes way for other output."""
        if self._stream and self._is_shown:
            self._draw(self._stream, "")

    def _draw(self, stream: TextIO, text: str) -> None:
        self._is_shown = bool(text)
        stream.write(f"\r{text}\x1b[K")
        stream.flush()


def _width(stream: TextIO) -> int:
    with suppress(OSError, ValueError):
        return os.get_terminal_size(stream.fileno()).columns or 80
    return 80
