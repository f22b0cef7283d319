"""Logs Dynamo's compilations, the guards that failed before each, and the recompile limit."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch._dynamo import guards
from torch._guards import CompileContext

from transpile.live._dynamo import patches
from transpile.live._dynamo.guard_failures import Failure, GuardedValues
from transpile.runtime._private import selftest

selftest.require({guards: "_get_closure_vars strip_local_scope"})


class Event(NamedTuple):
    """Dynamo had no graph for a frame. It compiled one, unless it hit a limit."""

    code: CodeType
    failures: tuple[Failure, ...]
    """Of the graph that was used last. Empty for a first compilation."""
    limit: int | None = None


def recompile_limit() -> int:
    return int(torch._dynamo.config.recompile_limit)


class CompileLog:
    """That of one compiled object. A trace that is thrown away leaves nothing in it."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._graphs: dict[str, GuardedValues] = {}
        """By compile id, which is how a reason names its graph."""
        self._missed: dict[str, Event] = {}
        """By the id of the compilation that is to follow."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        def followed_by(note: Any) -> Callable[..., Any]:
            def run(real: Any, *args: Any, **kwargs: Any) -> Any:
                result = real(*args, **kwargs)
                note(str(CompileContext.current_compile_id()), result, *args)
                return result

            return run

        with (
            patches.RECOMPILE_REASONS.wrapped(followed_by(self._note_reasons)),
            patches.RECOMPILE_LIMIT.wrapped(followed_by(self._note_limit)),
            patches.BUILD_GUARDS.wrapped(followed_by(self._note_guards)),
        ):
            yield

    def _note_reasons(self, key: str, reasons: list[str], _: Any, frame: Any, *__: Any) -> None:
        # The frame may also have the graphs of other compiled objects.
        pairs = (reason.partition(": ")[::2] for reason in reasons)
        own = (
            self._graphs[g].failures(why, frame.f_locals) for g, why in pairs if g in self._graphs
        )
        # A repair traces again after it has dropped the graphs, and their reasons with them.
        self._missed.setdefault(key, Event(frame.f_code, tuple(next(own, ()))))

    def _note_limit(self, key: str, verdict: tuple[bool, str], *_: Any) -> None:
        is_exceeded, setting = verdict
        if is_exceeded and (missed := self._missed.pop(key, None)):
            self.events.append(missed._replace(limit=getattr(torch._dynamo.config, setting)))

    def _note_guards(
        self, key: str, _: None, __: Any, code: CodeType, output: Any, *___: Any
    ) -> None:
        self.events.append(self._missed.pop(key, Event(code, ())))
        self._graphs[key] = GuardedValues(output)
