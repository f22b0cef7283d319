"""Tells a terminal what a slow search is doing, which would otherwise look like a hang."""

from __future__ import annotations

import sys
import time

from transpile.progress import Progress

QUIET_SECONDS = 3.0


class SearchProgress(Progress):
    def __init__(self) -> None:
        # A program that has replaced the stream would take the line for its own output.
        stream = sys.stderr if sys.stderr is sys.__stderr__ else None
        super().__init__(stream if stream and not stream.closed else None, only_on_terminal=True)
        self._began, self._traces = time.monotonic(), 0

    def note_trace(self) -> None:
        self._traces += 1
        self._tell(f"repairing graph breaks, trace {self._traces}")

    def note_graph(self) -> None:
        self._tell("compiling the graph")

    def _tell(self, step: str) -> None:
        """One trace is no more than `torch.compile` would have made."""
        if self._traces > 1 and time.monotonic() - self._began >= QUIET_SECONDS:
            self.say(f"transpile: {step}")
