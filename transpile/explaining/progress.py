"""Says what is being done, on one line of a terminal or on lines of a log."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TextIO

from transpile.codemod.terminal import Style, print_line
from transpile.explaining.wording import printable, width_of


class Progress:
    def __init__(self, stream: TextIO | None, *, only_on_terminal: bool = False) -> None:
        self._is_terminal = bool(stream and stream.isatty() and os.environ.get("TERM") != "dumb")
        self._stream = stream if self._is_terminal or not only_on_terminal else None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def clear(self) -> None:
        if self._is_terminal:
            self._overwrite("")

    def of(self, subject: str) -> Callable[[str], None]:
        return lambda step: self._show(f"transpile: {subject}: {step}")

    def _show(self, text: str) -> None:
        if self._is_terminal:
            self._overwrite(text)
        elif self._stream:
            print_line(self._stream, (text, Style.DIM))

    def _overwrite(self, text: str) -> None:
        assert self._stream
        # A line that wraps could not be erased.
        self._stream.write(f"\r\x1b[K{printable(text)[: width_of(self._stream) - 1]}")
        self._stream.flush()
