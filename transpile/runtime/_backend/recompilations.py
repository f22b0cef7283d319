"""Keeps a value that changes from call to call from compiling a joined graph again and again.

With the break, only the piece that reads the value was compiled again. Joined, the whole network
is, until Dynamo gives up and runs it uncompiled. So an int that has changed becomes a symbol, and
any other value brings the break back when it keeps changing.
"""

from __future__ import annotations

import collections
import re
import weakref
from collections.abc import Callable
from typing import NamedTuple

from transpile.runtime._private import breaks, frame_graphs, loose_ints, pins, surroundings
from transpile.runtime._private.pins import Pin
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal

_MOST_VALUES = 2

_Key = tuple[object, str]
"""Whose value it is, and which. Layers that share code have a value each, and none changes."""


class _Mark(NamedTuple):
    site: breaks.Site
    progress: pins.Progress


class _History:
    """What the graphs of one frame have held."""

    def __init__(self) -> None:
        self.graphs: list[tuple[set[_Key], Callable[[], None]]] = []
        """For each, the state that it holds, and how to discard it."""
        self.values = collections.defaultdict[_Key, set[tuple[str, object]]](set)
        self.values_of_anyone = collections.defaultdict[str, set[object]](set)
        self.stiff: set[str] = set()
        """Ints that must not become symbols."""
        self.restless: set[_Key] = set()
        self.warnings: set[tuple[object, tuple[str, int]]] = set()
        """Each restless value with each site. After the break, other frames meet them again."""


_histories = weakref.WeakSet[_History]()


def note_site(trace: Trace) -> None:
    _marks(trace).append(_Mark(breaks.served(trace)[-1], pins.progress(trace)))


def check(trace: Trace) -> None:
    """For a complete graph. It may have the frame traced again."""
    history, held = _history(trace), _keyed(trace, pins.pins_of(trace))
    _loosen(trace, history, held)
    if surroundings.break_is_fatal(trace):
        return
    places = {mark.site.place for mark in _marks(trace)} or {("", 0)}
    warnings = set().union(*(other.warnings for other in _histories))
    floats = _keyed(trace, pins.floats_of(trace))
    for at, (key, pin) in enumerate(held + floats):
        is_known = key in history.restless or any((_sign(pin), p) in warnings for p in places)
        if is_known or (at < len(held) and _keeps_changing(trace, history, key, pin)):
            history.restless.add(key)
            for state, discard in history.graphs:
                if key in state:  # They are for values that have passed.
                    discard()
            history.warnings.update((_sign(pin), place) for place in places)
            _bring_break_back(trace, pin)
    # Some changes are worth a graph each, but not at the price of running uncompiled.
    for _, pin in held if frame_graphs.is_last_compilation(trace) else ():
        values = history.values_of_anyone[pin.source] | {pin.value}
        if len(values) > _MOST_VALUES and not pin.is_size:
            _bring_break_back(trace, pin)


def note_compiled(trace: Trace) -> None:
    history, held = _history(trace), _keyed(trace, pins.pins_of(trace))
    state = {key for key, pin in held if not (pin.is_argument or pin.is_size)}
    history.graphs.append((state, frame_graphs.discarder(trace)))
    for key, pin in held:
        history.values[key].add((pin.formula, pin.value))
        history.values_of_anyone[pin.source].add(pin.value)


def stiffen(trace: Trace) -> None:
    """If ints were made symbols for this trace, traces the frame again without."""
    if loose := loose_ints.names():
        _history(trace).stiff |= loose
        loose_ints.trace_again_with(trace, ())


def _loosen(trace: Trace, history: _History, held: list[tuple[_Key, Pin]]) -> None:
    history.stiff |= loose_ints.feeding_floats(trace)
    changed = {
        pin.source
        for key, pin in held
        if pin.is_static_int
        and key not in history.restless
        and history.values.get(key, set()) - {("", pin.value)}
    }
    wanted = (loose_ints.names() | changed) - history.stiff
    if wanted != loose_ints.names() and loose_ints.are_allowed(trace):
        loose_ints.trace_again_with(trace, wanted)


def _keeps_changing(trace: Trace, history: _History, key: _Key, pin: Pin) -> bool:
    earlier = history.values.get(key, ())
    values = {one for one in earlier if one[0] in ("", pin.formula)} | {(pin.formula, pin.value)}
    passed = [mark.progress for mark in _marks(trace) if not pin.precedes(mark.progress)]
    if pin.is_size:
        # Sizes reach all that follows, so the break spares only what comes before it.
        spares_most = passed and 2 * passed[-1].inputs >= pins.progress(trace).inputs
        had_static_size = len(history.graphs) > len(earlier)
        return bool(spares_most) and len(values) + had_static_size > _MOST_VALUES
    if pin.is_argument and _marks(trace) and not (passed or pin.is_inside_site):
        return False  # Dynamo would compile this frame as often with the break.
    # Each value of such a float costs two compilations, of which the backend gives up the first.
    return len(values) + pin.is_stiff_float > _MOST_VALUES


def _bring_break_back(trace: Trace, pin: Pin) -> None:
    """First the nearest break, so that the rest of the network may stay whole."""
    refusal = Refusal(
        f"`{_readable(pin)}` changes from call to call, "
        "which would compile the whole joined graph again each time"
    )
    standing = breaks.standing(trace)
    marks = [mark for mark in _marks(trace) if mark.site in standing]
    if marks and not breaks.has_taken_back(trace, refusal):
        nearest = next((mark for mark in marks if pin.precedes(mark.progress)), marks[-1])
        breaks.take_back(trace, [nearest.site], refusal)
    breaks.take_back_all(trace, refusal)


def _sign(pin: Pin) -> object:
    """What another frame would know the value by, where it has another name."""
    return (pin.module, pin.path) if pin.module is not None else (pin.is_size, pin.value)


def _readable(pin: Pin) -> str:
    name = re.sub(r"\._(?:modules|buffers|parameters)\['(\w+)'\]", r".\1", pin.source)
    return re.sub(r"\b[LG]\['(\w+)'\]", r"\1", name)


def _keyed(trace: Trace, found: list[Pin]) -> list[tuple[_Key, Pin]]:
    owners = pins.frame_owners(trace)
    return [((owners if pin.module is None else pin.module, pin.path), pin) for pin in found]


def _marks(trace: Trace) -> list[_Mark]:
    return trace.shared("marks", list[_Mark])


def _history(trace: Trace) -> _History:
    history: _History = frame_graphs.state(trace).setdefault("history", _History())
    _histories.add(history)
    return history
