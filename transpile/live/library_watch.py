"""Watches one trace for calls into installed packages, and ends its graph at eager ones."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch.fx import Node

from transpile.live import library_calls, model_work
from transpile.live._dynamo import traced_frames
from transpile.live._dynamo.conversion_watch import as_written
from transpile.live.files import is_installed, is_internal
from transpile.live.library_calls import Call, EagerCalls, Key
from transpile.runtime._private import hooks, nodes, surroundings
from transpile.runtime._private.trace import Trace

_LOADS = ("LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


@dataclass
class Visit:
    """A call that the trace has followed into an installed package."""

    key: Key
    caller: CodeType
    frame: Any
    is_statement: bool
    before: Node | None
    last: Node | None = None
    codes: set[CodeType] = field(default_factory=set)
    """The functions that it has entered."""
    error: BaseException | None = None
    is_eager: bool = False

    def keeps_state(self) -> bool:
        return any(library_calls.keeps_state(code) for code in self.codes)


class LibraryWatch:
    def __init__(
        self,
        trace: Trace,
        eager: EagerCalls,
        on_stop: Callable[[], None],
        on_crash: Callable[[BaseException], None],
    ) -> None:
        """`on_stop` comes before the break at an eager call. Both may end the trace."""
        self._trace, self._eager, self._on_stop, self._on_crash = trace, eager, on_stop, on_crash
        self._open: list[Visit] = []
        self._closed: list[Visit] = []
        traced_frames.follow(trace, self._enter, self._leave)

    def has_stopped_at(self, error: BaseException) -> bool:
        """Whether this break was made on purpose, at an eager call."""
        return any(visit.is_eager for visit in self._ended_by(error))

    def make_eager(self, error: BaseException) -> list[Visit]:
        """Offers the calls that `error` has ended, from the outermost. Gives all that became eager.

        The graph ends here anyway. So it can also do without the bookkeeping that has followed its
        last use of a weight, whose changing state would have the whole model recompiled.
        """
        taken = next(filter(self._offer, self._ended_by(error)), None)
        return [taken, *self.make_tail_eager()] if taken else []

    def make_tail_eager(self) -> list[Visit]:
        tail = []
        for visit in (one for one in reversed(self._closed) if not one.error):
            if model_work.uses_weights(self._after(visit.before)):
                break
            if visit.keeps_state() and self._offer(visit):
                tail.append(visit)
        return tail

    def is_idle(self) -> bool:
        """Whether the frame does too little for a graph, so far and in the rest of its code."""
        if model_work.uses_weights(self._after(None)):
            return False
        inside = {node for visit in self._closed for node in self._light_part(visit)}
        calls = [node for node in self._after(None) if node not in inside]
        if not model_work.is_light(calls):
            return False
        with contextlib.suppress(Exception):  # A variable may be one that Dynamo does not support.
            return surroundings.is_complete(self._trace) or not self._may_work_later()
        return False

    def _enter(self, frame: Any) -> None:
        code = as_written(frame.f_code)
        if is_internal(code.co_filename):
            return
        callers = self._trace.frames()
        caller = next((one for one in callers if not is_internal(one.f_code.co_filename)), None)
        key = caller and library_calls.key_of(caller.f_code, caller.lineno, code)
        if key and not _may_break(Trace(caller, is_site=False)):
            key = None
        if caller and key:
            is_statement = library_calls.is_dropped(traced_frames.instructions_left(caller))
            newest = self._trace.newest_node()
            self._open.append(Visit(key, as_written(caller.f_code), frame, is_statement, newest))
        for visit in self._open:
            visit.codes.add(code)
        if key in self._eager:
            self._open[-1].is_eager = True
            self._on_stop()
            hooks.break_graph(f"`{code.co_name}` runs in eager mode")

    def _leave(self, frame: Any, error: BaseException | None) -> None:
        if self._open and self._open[-1].frame is frame:
            self._closed.append(visit := self._open.pop())
            visit.error, visit.last = error, self._trace.newest_node()
            if error and traced_frames.is_crash(error):
                self._on_crash(error)

    def _ended_by(self, error: BaseException) -> list[Visit]:
        causes = set(map(id, _causes(error)))
        return [visit for visit in reversed(self._closed) if id(visit.error) in causes]

    def _offer(self, visit: Visit) -> bool:
        calls = self._nodes_of(visit)
        if visit.key in self._eager or model_work.uses_weights(calls):
            return False
        files = (code.co_filename for code in visit.codes)
        follows = bool(self._eager) and all(map(is_installed, files))
        # A call without operators gives Dynamo no piece to compile, and is cheaper left to it.
        has_pieces = bool(calls) or traced_frames.is_crash(visit.error)
        is_bookkeeping = has_pieces and (visit.keeps_state() or visit.is_statement or follows)
        try:
            variables = traced_frames.variables_of(visit.frame)
        except Exception:  # One of them is a thing that Dynamo does not support.
            return False
        return self._eager.offer(
            Call(visit.key, visit.frame.f_code, variables, visit.is_statement), is_bookkeeping
        )

    def _after(self, start: Node | None) -> list[Node]:
        later = nodes.after(start) if start else self._trace.output.tracers[0].graph.nodes
        return list(filter(nodes.is_call, later))

    def _nodes_of(self, visit: Visit) -> list[Node]:
        if visit.last is visit.before:
            return []
        return [node for node in self._after(visit.before) if visit.last and node <= visit.last]

    def _light_part(self, visit: Visit) -> list[Node]:
        """Many small operators in a library's function do not make its caller a model."""
        calls = self._nodes_of(visit)
        return [node for node in calls if model_work.is_light([node])]

    def _may_work_later(self) -> bool:
        """A method of the model does not count, since Dynamo compiles that by itself."""
        root = self._trace.output.root_tx
        left = traced_frames.instructions_left(root)
        named = traced_frames.operands_of(root)
        for load, following in itertools.pairwise(left):
            if load.opname.startswith(_LOADS):
                *_, name = load.argval if isinstance(load.argval, tuple) else [load.argval]
                held = traced_frames.variable(root, name)
                if following.opname in _ATTRIBUTES:
                    held = [model_work.member(one, following.argval) for one in held]
                named += held
        return model_work.has_weights(named) or not model_work.are_small(named)


def _may_break(at: Trace) -> bool:
    return not (surroundings.break_is_fatal(at) or surroundings.is_in_transform(at))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
