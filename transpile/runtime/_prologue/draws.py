"""Lets a prologue draw from NumPy's and Python's generators, and yet leave them as they were.

Guards also run for graphs that are then not used. So only the graph's call moves the generators on.
"""

from __future__ import annotations

import copy
import random
import sys
from typing import Any

SOURCE = "random numbers"
"""Among the sources of each step that depends on a draw."""
_States = dict[Any, Any]


def is_generator(value: object) -> bool:
    return is_generator_type(type(value))


def is_generator_type(kind: type | None) -> bool:
    numpy = sys.modules.get("numpy.random")
    return kind is random.Random or bool(numpy and kind in (numpy.Generator, numpy.RandomState))


class Draws:
    """Those of one run. Inside a `with` block, each generator that is used goes on from them."""

    def __init__(self) -> None:
        self._before: _States = {}
        self._after: _States = {}
        self._active: list[Any] = []
        self._marks: list[_States] = [{}]

    def __enter__(self) -> Draws:
        return self

    def __exit__(self, *_: object) -> None:
        while self._active:
            holder = self._active.pop()
            self._after = self._after | {holder: _get(holder)}
            _set(holder, self._before[holder])

    @property
    def are_made(self) -> bool:
        return bool(self._before)

    @property
    def has_used_python(self) -> bool:
        return any(type(holder) is random.Random for holder in self._before)

    def use(self, generator: Any) -> None:
        # Several of NumPy's generators may share one bit generator.
        if (holder := getattr(generator, "bit_generator", generator)) in self._active:
            return
        if holder in self._after:
            _set(holder, self._after[holder])
        else:
            self._before = self._before | {holder: _get(holder)}
        self._active.append(holder)

    def mark(self) -> None:
        """Notes a point to which `rewind` can go back."""
        self._marks = [*self._marks, self._after | {one: _get(one) for one in self._active}]

    def copy(self) -> Draws:
        """Outside a block. Later draws in either leave the other as it is."""
        return copy.copy(self)

    def are_stale(self) -> bool:
        """Whether one of Python's generators is no longer where they began."""
        own = (holder for holder in self._before if type(holder) is random.Random)
        return any(holder.getstate() != self._before[holder] for holder in own)

    def commit(self) -> None:
        for holder, state in self._after.items():
            _set(holder, state)

    def rewind(self, mark: int = 0) -> None:
        for holder, state in (self._before | self._marks[mark]).items():
            _set(holder, state)


def _get(holder: Any) -> Any:
    if type(holder) is random.Random:
        return holder.getstate()
    state = holder.get_state(legacy=False) if is_generator(holder) else holder.state
    if state["bit_generator"] == "MT19937":  # NumPy reads a list many times faster
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


def _set(holder: Any, state: Any) -> None:
    if type(holder) is random.Random:
        holder.setstate(state)
    elif is_generator(holder):
        holder.set_state(state)
    else:
        holder.state = state
