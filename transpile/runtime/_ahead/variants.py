"""Bounds the graphs that one frame gets for the values that it reads ahead."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from transpile.runtime._ahead import self_contained
from transpile.runtime._private import backends, breaks, frame_graphs, guard_inputs, surroundings
from transpile.runtime._private.trace import Trace

MOST_VARIANTS = 5
_MOST_PINNED = {int: 2, float: 1}
"""A number that the graph needs as a constant, and that has more values, keeps changing."""
_AFTER_GIVING_UP = 2
"""How many further variants the other sites get, when one is no longer decided ahead."""

Place = tuple[str, int]
Key = tuple[object, ...]
"""Tells a read from the others of a trace, and is the same in the frame's next trace."""


@dataclass(frozen=True)
class Read:
    key: Key
    place: Place
    value: object
    symbol: Any = None
    """The SymInt that stands for it, if there is one."""

    @property
    def is_pinned(self) -> bool:
        return self.symbol is None or guard_inputs.is_specialized(self.symbol)


class History:
    """What the graphs of one frame have read."""

    def __init__(self) -> None:
        self.has_symbols = False
        """Whether an int has changed. Then all are symbols, or each would cost a compilation."""
        self.compiler: Callable[[], object] = lambda: None
        self.given_up: dict[Place, str] = {}
        self.whole_calls: set[Place] = set()
        """The functions that the prologue is to call, since their reads would keep changing."""
        self.count = 0
        """Of the graphs that differ from another only in what was read, and the first."""
        self.is_near_limit = False
        self.eager_calls = 0
        self.resume: Callable[[], None] | None = None
        """Has Dynamo compile what the frame calls again, after one of those."""
        self._limit = MOST_VARIANTS
        self._values = collections.defaultdict[Key, set[object]](set)
        self._pinned = collections.defaultdict[Key, set[object]](set)
        self._outcomes = collections.defaultdict[Key, set[object]](set)
        self._discarders: list[Callable[[], None]] = []

    def has_changed(self, key: Key, value: object) -> bool:
        return bool(self._values.get(key, set()) - {value})

    def is_missed(self) -> bool:
        """Whether this call got as far as a prologue of the frame, and yet found no graph."""
        return guard_inputs.latest.owner is self

    def note_eager_call(self, resume: Callable[[], None]) -> None:
        self.eager_calls, self.resume = self.eager_calls + 1, resume

    def excess(self, trace: Trace, reads: list[Read], is_missed: bool) -> Place | None:
        """The site to give up, if the graph that makes `reads` would be one too many."""
        for read in reads:
            pinned = (self._pinned.get(read.key, set()) | {read.value}) - {0, 1}
            is_counted = (
                read.is_pinned and read.value in pinned and type(read.value) in _MOST_PINNED
            )
            if is_counted and len(pinned) > _MOST_PINNED[type(read.value)]:
                return read.place
        if not is_missed or self.count < self._limit:
            return None

        def variety(read: Read) -> tuple[int, int]:
            outcomes = self._outcomes.get(read.key, set()) | {_outcome(trace, read)}
            return len(outcomes) - 1, self.has_changed(read.key, read.value)

        scores = collections.defaultdict[Place, tuple[int, int]](lambda: (0, 0))
        for read in reversed(reads):
            (outcomes, changes), (more, is_changed) = scores[read.place], variety(read)
            scores[read.place] = outcomes + more, changes + is_changed
        return max(scores, key=scores.__getitem__)

    def give_up(self, place: Place, reason: str) -> None:
        self.given_up[place] = reason
        self.start_over()

    def start_over(self) -> None:
        guard_inputs.latest.owner = None
        self._limit = max(self._limit, self.count + _AFTER_GIVING_UP)
        while self._discarders:
            self._discarders.pop()()

    def note_compiled(
        self, trace: Trace, reads: list[Read], is_missed: bool, discard: Callable[[], None]
    ) -> None:
        self.count += is_missed or not self.count
        self._discarders.append(discard)
        for read in reads:
            self._values[read.key].add(read.value)
            self._outcomes[read.key].add(_outcome(trace, read))
            if read.is_pinned:
                self._pinned[read.key].add(read.value)


_histories = WeakIdKeyDictionary()
"""By the frame's code."""


def history_of(trace: Trace) -> History:
    history: History = frame_graphs.state(trace).setdefault("variants", History())
    history.compiler = backends.identity(trace)
    _histories[frame_graphs.code_of(trace)] = history
    return history


def why_given_up(trace: Trace, place: Place) -> str | None:
    """In any frame of this compiled callable. After the break, the frames further in meet it."""
    own = history_of(trace)
    is_last = frame_graphs.is_last_compilation(trace) and not surroundings.break_is_fatal(trace)
    if is_last and not own.is_missed():  # No graph could get a further variant after this one.
        own.is_near_limit = True
        own.start_over()
    if own.is_near_limit:
        return "the frame is at Dynamo's recompile limit"
    related = (
        history
        for code, history in _histories.items()
        if history.compiler() is own.compiler() and frame_graphs.is_known(code)
    )
    return next(filter(None, (one.given_up.get(place) for one in (own, *related))), None)


def place_of(code: types.CodeType) -> Place:
    """A rewrite keeps it."""
    return code.co_filename, code.co_firstlineno


def callers(trace: Trace) -> set[Place]:
    """The functions around a read that a prologue could call."""
    functions = filter(self_contained.holds_for, surroundings.inlined_functions(trace))
    return {place_of(function.__code__) for function in functions}


def call_whole(trace: Trace, functions: set[Place]) -> None:
    """Traces the frame again, with these left to its prologue. Returns if that has been tried."""
    history = history_of(trace)
    if functions - history.whole_calls:
        history.whole_calls |= functions
        history.start_over()
        breaks.trace_afresh(trace, "a function loops over what it reads from a tensor")


def may_be_symbols() -> bool:
    return bool(torch.compiler.config.automatic_dynamic_shapes) or are_symbols_at_once()


def are_symbols_at_once() -> bool:
    """As under `dynamic=True`."""
    return not torch.compiler.config.assume_static_by_default


def _outcome(trace: Trace, read: Read) -> object:
    return read.value if read.is_pinned else guard_inputs.conditions_on(trace, read.symbol)
