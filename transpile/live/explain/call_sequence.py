"""Calls a model as a program does: in order, and without a rollback between the calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from transpile.live._dynamo.compile_log import CompileLog, recompile_limit
from transpile.live.explain.calls import Call

_MOST_CALLS = 32


def calls_to_pass_limit() -> int:
    """A repaired model takes some calls to get a break back, and may then count from the start."""
    return min(2 * recompile_limit(), _MOST_CALLS)


class CallSequence(NamedTuple):
    calls: Sequence[Call]
    is_recorded: bool
    """Whether a script made them. It may have changed the model between two."""

    def play(self, compiled: Callable[..., Any], log: CompileLog, least: int = 0) -> Iterator[int]:
        """Yields the count after each call. The last is repeated for as long as it compiles."""
        number, has_compiled = 0, False
        most = len(self.calls) - 1 + calls_to_pass_limit()
        while number < max(len(self.calls), least) or (has_compiled and number < most):
            call, logged = self.calls[min(number, len(self.calls) - 1)], len(log.events)
            has_own_state = number == 0 or (self.is_recorded and number < len(self.calls))
            arguments = call.prepare() if has_own_state else call.arguments()
            with contextlib.suppress(Exception), call.modes.entered(), log.recording():
                arguments.give_to(compiled)
            has_compiled = len(log.events) > logged
            yield (number := number + 1)
