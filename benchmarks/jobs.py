"""Lets compilations overlap, and gives each timing the whole machine."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T, _R = TypeVar("_T"), TypeVar("_R")


def run(work: Callable[[_T], _R], items: Iterable[_T], at_once: int) -> list[_R]:
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(work, items))


class ReadWriteLock:
    """Nobody begins to share it while another waits to hold it alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sharing = self._waiting = 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting)
            self._sharing += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharing -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._changed:
            self._waiting += 1
            self._changed.wait_for(lambda: not self._sharing)
            try:
                yield
            finally:
                self._waiting -= 1
                self._changed.notify_all()
