"""Spreads calls over processes.

The standard pools cannot say which call a killed worker had, and give up all the others with it.
Workers here only compute. So one may die at any moment, and nothing on disk is the worse for it.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

from transpile.codemod.signals import held_signals, release_signals

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

# Results wait for those before them. This many for each worker bounds the memory that they take.
_LEAD = 128


def can_fork() -> bool:
    """A forked worker starts with the rewriter loaded, but could inherit another thread's lock."""
    return sys.platform == "linux" and threading.active_count() == 1


class Pool(Generic[_Task, _Result]):
    """Up to `size` workers that call `work`. `lost` answers for one that dies."""

    def __init__(
        self, size: int, work: Callable[[_Task], _Result], lost: Callable[[_Task, str], _Result]
    ) -> None:
        self._size, self._work, self._lost = size, work, lost
        self._processes: dict[Connection, multiprocessing.process.BaseProcess] = {}
        self._busy: dict[Connection, tuple[int, _Task]] = {}
        self._done: dict[int, _Result] = {}

    def map(self, tasks: Iterable[_Task]) -> Iterator[_Result]:
        """The results, in the order of `tasks`. Closing the iterator ends the workers."""
        waiting, sent, given = iter(tasks), 0, 0
        try:
            while True:
                while self._has_room(sent - given) and (task := next(waiting, None)) is not None:
                    self._send(sent, task)
                    sent += 1
                if given == sent:
                    return
                self._receive(timeout=0 if given in self._done else None)
                if given in self._done:
                    yield self._done.pop(given)
                    given += 1
        finally:
            with held_signals():
                for pipe in list(self._processes):
                    self._end(pipe)

    def _has_room(self, outstanding: int) -> bool:
        size = max(self._size, 1)
        return len(self._busy) < size and outstanding <= (_LEAD * size if self._size else 0)

    def _send(self, index: int, task: _Task) -> None:
        for pipe in [pipe for pipe, process in self._processes.items() if pipe not in self._busy]:
            if self._processes[pipe].is_alive():
                break
            self._end(pipe)
        else:
            try:
                pipe = self._start()
            except OSError:  # The system has no room for another process.
                self._size = len(self._processes)
                self._done[index] = self._work(task)
                return
        self._busy[pipe] = index, task
        with suppress(OSError):  # If the worker has just died, the wait for its answer tells.
            pipe.send(task)

    def _receive(self, timeout: float | None) -> None:
        ready = wait(list(self._busy), timeout)
        for pipe in [pipe for pipe in self._busy if pipe in ready]:
            index, task = self._busy.pop(pipe)
            try:
                self._done[index] = pipe.recv()
            except (EOFError, OSError):
                self._processes[pipe].join(1)  # Its pipe closes just before it has a status.
                self._done[index] = self._lost(task, _described(self._end(pipe)))

    def _start(self) -> Connection:
        forks = can_fork()
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        ours, theirs = multiprocessing.Pipe()
        inherited = [ours, *self._processes] if forks else []
        arguments = self._work, theirs, inherited, os.curdir if forks else os.getcwd()
        process = context.Process(target=_serve, args=arguments, daemon=True)
        with theirs, held_signals(), nullcontext() if forks else _away_from_the_project():
            process.start()
            self._processes[ours] = process
        return ours

    def _end(self, pipe: Connection) -> int:
        process = self._processes.pop(pipe)
        process.kill()
        process.join()
        pipe.close()
        return process.exitcode or 0


@contextmanager
def _away_from_the_project() -> Iterator[None]:
    """A new interpreter imports from its working directory, which holds the code being read."""
    # The way back must not depend on a name, which someone may change meanwhile.
    here = os.open(os.curdir, os.O_RDONLY) if os.chdir in os.supports_fd else os.getcwd()
    try:
        os.chdir(os.path.dirname(os.__file__))
        yield
    finally:
        os.chdir(here)
        if isinstance(here, int):
            os.close(here)


def _serve(
    work: Callable[[Any], Any], pipe: Connection, inherited: list[Connection], directory: str
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for all.
    release_signals()
    for other in inherited:
        other.close()  # Or this worker would not notice the death of its parent.
    os.chdir(directory)
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(work(pipe.recv()))


def _described(status: int) -> str:
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"ended with status {status}"
