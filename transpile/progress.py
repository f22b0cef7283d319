"""The progress line of `check`, `fix`, `explain` and `compile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TextIO

from transpile.terminal import Style, escape, is_terminal, print_line, width_of

_BAR_WIDTH = 30


class Progress:
    """One line that redraws itself on a terminal. Elsewhere, it can log each phase of `of`."""

    def __init__(self, stream: TextIO | None, *, only_on_terminal: bool = False) -> None:
        self._terminal = stream if stream and is_terminal(stream) else None
        self._log = None if self._terminal or only_on_terminal else stream
        self._shown = self._phase = ""

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def say(self, text: str) -> None:
        if self._terminal and text != self._shown:
            self._shown = text
            # A line that wraps could not be erased.
            self._terminal.write(f"\r{escape(text)[: width_of(self._terminal) - 1]}\x1b[K")
            self._terminal.flush()

    def clear(self) -> None:
        """Makes way for other output."""
        self.say("")

    def count(self, done: int, total: int) -> None:
        figures = f" {done}/{total} files"
        width = max(0, min(_BAR_WIDTH, width_of(self._terminal) - len(figures) - 3))
        self.say(f"[{'#' * (width * done // total):-<{width}}]{figures}")

    def of(self, subject: str) -> Callable[[str, str], None]:
        """A function that takes the phase, and the step within it."""
        return lambda phase, step: self._show(f"transpile: {subject}: {phase}", step)

    def _show(self, phase: str, step: str) -> None:
        self.say(f"{phase}, {step}")
        if self._log and phase != self._phase:
            print_line(self._log, (phase, Style.DIM))
        self._phase = phase
