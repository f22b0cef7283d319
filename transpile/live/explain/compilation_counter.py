"""Counts the compilations that a program would see, and compiles afresh only if it has to.

The runs that are compared roll the model back and repeat its calls, which no program does. That
changes the count only where something recompiles.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

from transpile.live._dynamo.compile_log import CompileLog
from transpile.live.explain.call_sequence import CallSequence
from transpile.live.explain.compiler import Compiler, Side
from transpile.live.explain.places import Project
from transpile.live.explain.recompilations import compilations_of, has_recompiled
from transpile.live.explain.results import CompilationCounts
from transpile.live.swaps import suspended


class CompilationCounter:
    def __init__(
        self, compiler: Compiler, sequence: CallSequence, progress: Callable[[str, str], None]
    ) -> None:
        self._compiler, self._sequence, self._progress = compiler, sequence, progress
        self._before: CompileLog | None = None
        self._after: CompileLog | None = None
        self._calls = 0

    def reuse(self, plain: Side, repaired: Side, is_stateful: bool) -> None:
        """Takes the logs of the compared runs, where they hold for the sequence too."""
        with suspended():
            self._before = self._confirmed(plain, is_stateful)
        self._after = self._confirmed(repaired, is_stateful)

    def counts(self, model: Any, project: Project) -> CompilationCounts:
        """The compared runs must have ended, or their graphs would count towards the limit."""
        if not self._before:
            with self._compiler.aside(), suspended():
                self._before = self._played(self._compiler.plain(), "torch.compile")
        if not self._after:
            gc.collect()  # The runtime remembers what kept changing, until its graphs are freed.
            with self._compiler.aside(), self._compiler.repaired() as side:
                self._after = self._played(side, "repaired")
        logs = self._before, self._after
        before, after = (compilations_of(log.events, model, project) for log in logs)
        return CompilationCounts(self._calls, before, after)

    def _confirmed(self, side: Side, is_stateful: bool) -> CompileLog | None:
        events, known = side.log.events, len(side.log.events)
        if any(e.limit is not None for e in events) or (is_stateful and has_recompiled(events)):
            return None
        for calls in self._sequence.play(side.compiled, side.log):
            if has_recompiled(events[known:]):
                return None
            self._calls = max(self._calls, calls)
        return side.log

    def _played(self, side: Side, label: str) -> CompileLog:
        for calls in self._sequence.play(side.compiled, side.log, least=self._calls):
            self._progress("counting compilations", f"{label}, call {calls}")
            self._calls = max(self._calls, calls)
        return side.log
