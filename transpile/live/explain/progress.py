"""Says what is being done, on one line of a terminal or on lines of a log."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TextIO

from transpile.live.explain.wording import printable, width_of
from transpile.terminal import Style, print_line


class Progress:
    def __init__(self, stream: TextIO | None, *, only_on_terminal: bool = False) -> None:
        self._is_terminal = bool(stream and stream.isatty() and os.environ.get("TERM") != "dumb")
        self._stream = stream if self._is_terminal or not only_on_terminal else None
        self._phase = ""

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def clear(self) -> None:
        if self._is_terminal:
            self._overwrite("")

    def of(self, subject: str) -> Callable[[str, str], None]:
        return lambda phase, step: self._show(f"transpile: {subject}: {phase}", step)

    def _show(self, phase: str, step: str) -> None:
        if self._is_terminal:
            self._overwrite(f"{phase}, {step}")
        elif self._stream and phase != self._phase:
            print_line(self._stream, (phase, Style.DIM))
        self._phase = phase

    def _overwrite(self, text: str) -> None:
        assert self._stream
        # A line that wraps could not be erased.
        self._stream.write(f"\r\x1b[K{printable(text)[: width_of(self._stream) - 1]}")
        self._stream.flush()
