"""Recompilation control: keeps a changing value from recompiling a repaired graph without end.

With the break, only the piece that reads the value was recompiled. Repaired, the whole network
is, until Dynamo gives up and runs it uncompiled. So a number that has changed becomes an input,
and any other value brings the break back when it keeps changing.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import NamedTuple

from transpile.runtime._private import (
    breaks,
    dynamic_numbers,
    frame_graphs,
    guard_inputs,
    specializations,
    surroundings,
)
from transpile.runtime._private.specializations import Specialized
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import spelled
from transpile.runtime._refusal import Refusal
from transpile.runtime._unsupported import changing_numbers

_MOST_VALUES = 2

_Key = tuple[object, str]
"""Whose value it is, and which. Layers that share code have a value each, and none changes."""


class _Mark(NamedTuple):
    site: breaks.Site
    progress: specializations.Progress


class _History:
    """What the graphs of one frame have held."""

    def __init__(self) -> None:
        self.graphs: list[tuple[set[_Key], Callable[[], None]]] = []
        """For each, the state that it holds, and how to discard it."""
        self.values = collections.defaultdict[_Key, set[tuple[str, object]]](set)
        self.values_of_anyone = collections.defaultdict[str, set[object]](set)
        self.static: set[str] = set()
        """Numbers that must stay constants."""
        self.was_whole = False
        """Whether the latest graph ended without a break."""
        self.needed_as_constants: set[_Key] = set()
        """Floats that a backend has specialized."""
        self.changing: set[_Key] = set()
        self.warnings: set[tuple[object, tuple[str, int]]] = set()
        """Each changing value with each site. After the break, other frames meet them again."""

    def note_floats(self, held: list[tuple[_Key, Specialized]]) -> None:
        self.needed_as_constants.update(key for key, pin in held if pin.is_specialized_float)


_histories = weakref.WeakSet[_History]()


def note_site(trace: Trace) -> None:
    _marks(trace).append(_Mark(breaks.served(trace)[-1], specializations.progress(trace)))


def check(trace: Trace) -> None:
    """For a complete graph. It may have the frame traced again."""
    history, held = _history(trace), _keyed(trace, specializations.of(trace))
    _make_dynamic(trace, held, 1)
    if surroundings.break_is_fatal(trace):
        return
    places = {mark.site.place for mark in _marks(trace)} or {("", 0)}
    warnings = set().union(*(other.warnings for other in _histories))
    floats = _keyed(trace, specializations.floats_of(trace))
    for at, (key, pin) in enumerate(held + floats):
        is_known = key in history.changing or any((_sign(pin), p) in warnings for p in places)
        is_known |= key in history.needed_as_constants and pin.source in history.static
        if is_known or (at < len(held) and _keeps_changing(trace, history, key, pin)):
            history.changing.add(key)
            for state, discard in history.graphs:
                if key in state:  # They are for values that have passed.
                    discard()
            history.warnings.update((_sign(pin), place) for place in places)
            _bring_break_back(trace, pin)
    # Some changes are worth a graph each, but not at the price of running uncompiled.
    if frame_graphs.is_last_compilation(trace):
        for _, pin in held:
            values = history.values_of_anyone[pin.source] | {pin.value}
            if len(values) > _MOST_VALUES and not pin.is_size:
                _bring_break_back(trace, pin)
        if guard_inputs.counts_towards_limit(trace):
            reason = "the repaired graph has reached the recompile limit"
            breaks.take_back_all(trace, Refusal(reason))


def note_compiled(trace: Trace) -> None:
    history, held = _history(trace), _keyed(trace, specializations.of(trace))
    state = {key for key, pin in held if not (pin.is_argument or pin.is_size)}
    history.note_floats(held)
    history.was_whole = not surroundings.ends_in_break(trace)
    history.graphs.append((state, frame_graphs.discarder(trace)))
    for key, pin in held:
        history.values[key].add((pin.formula, pin.value))
        history.values_of_anyone[pin.source].add(pin.value)


def retry_with_constants(trace: Trace) -> None:
    """If numbers were made dynamic for this trace, traces the frame again without."""
    if dynamic := dynamic_numbers.names():
        _history(trace).static |= dynamic
        dynamic_numbers.trace_again_with(trace, (), changing_numbers.replace)


def note_break(trace: Trace) -> None:
    """A number is not worth a break in a frame that had none."""
    if dynamic_numbers.names() and _history(trace).was_whole:
        retry_with_constants(trace)


def make_numbers_dynamic(trace: Trace) -> None:
    """For a complete graph without a repair. It may have the frame traced again."""
    _make_dynamic(trace, _keyed(trace, specializations.of(trace)), _MOST_VALUES)


def _make_dynamic(trace: Trace, held: list[tuple[_Key, Specialized]], most_values: int) -> None:
    history = _history(trace)
    dynamic, pinned = dynamic_numbers.names(), {pin.source for _, pin in held if pin.is_number}
    history.static |= dynamic_numbers.feeding_floats(trace) | (dynamic & pinned)
    history.note_floats(held)
    numbers = [(key, pin) for key, pin in held if pin.is_number]
    changed = {
        pin.source
        for key, pin in numbers + _keyed(trace, specializations.floats_of(trace))
        if key not in history.changing
        and len(history.values.get(key, set()) | {(pin.formula, pin.value)}) > most_values
        and (pin.is_number or key in history.needed_as_constants)
    }
    wanted = (dynamic | changed) - history.static
    if wanted != dynamic and dynamic_numbers.are_allowed(trace):
        dynamic_numbers.trace_again_with(trace, wanted, changing_numbers.replace)


def _keeps_changing(trace: Trace, history: _History, key: _Key, pin: Specialized) -> bool:
    earlier = history.values.get(key, ())
    values = {one for one in earlier if one[0] in ("", pin.formula)} | {(pin.formula, pin.value)}
    passed = [mark.progress for mark in _marks(trace) if not pin.precedes(mark.progress)]
    if pin.is_size:
        # Sizes reach all that follows, so the break spares only what comes before it.
        spares_most = passed and 2 * passed[-1].inputs >= specializations.progress(trace).inputs
        had_static_size = len(history.graphs) > len(earlier)
        return bool(spares_most) and len(values) + had_static_size > _MOST_VALUES
    if pin.is_argument and _marks(trace) and not (passed or pin.is_inside_site):
        return False  # Dynamo would compile this frame as often with the break.
    # Each value of such a float costs two compilations, of which the backend gives up the first.
    return len(values) + pin.is_specialized_float > _MOST_VALUES


def _bring_break_back(trace: Trace, pin: Specialized) -> None:
    """First the nearest break, so that the rest of the network may stay whole."""
    refusal = Refusal(
        f"{spelled(pin.source)} changes from call to call, "
        "which would recompile the whole repaired graph each time"
    )
    standing = breaks.standing(trace)
    marks = [mark for mark in _marks(trace) if mark.site in standing]
    if marks and not breaks.has_taken_back(trace, refusal):
        nearest = next((mark for mark in marks if pin.precedes(mark.progress)), marks[-1])
        breaks.take_back(trace, [nearest.site], refusal)
    breaks.take_back_all(trace, refusal)


def _sign(pin: Specialized) -> object:
    """What another frame would know the value by, where it has another name."""
    return (pin.module, pin.path) if pin.module is not None else (pin.is_size, pin.value)


def _keyed(trace: Trace, found: list[Specialized]) -> list[tuple[_Key, Specialized]]:
    owners = specializations.frame_owners(trace)
    return [((owners if pin.module is None else pin.module, pin.path), pin) for pin in found]


def _marks(trace: Trace) -> list[_Mark]:
    return trace.shared("marks", list[_Mark])


def _history(trace: Trace) -> _History:
    history: _History = frame_graphs.state(trace).setdefault("history", _History())
    _histories.add(history)
    return history
