"""A process pool in which a killed worker costs only its own task.

Workers only compute. So one may die at any moment, and nothing on disk is the worse for it.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import TypeVar

from transpile.codemod.signals import held_signals, release_signals

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

_MOST_WORKERS = 61 if sys.platform == "win32" else sys.maxsize  # ProcessPoolExecutor's limit


def can_fork() -> bool:
    """A forked worker starts with the rewriter loaded, but could inherit another thread's lock."""
    return sys.platform == "linux" and threading.active_count() == 1


def map_in_workers(
    work: Callable[[_Task], _Result],
    tasks: Iterable[_Task],
    size: int,
    lost: Callable[[_Task], _Result],
) -> Iterator[_Result]:
    """The results, in order. `lost` answers for a task whose worker dies.

    A broken pool cannot say which task that was, so the next one then gets a pool of its own.
    """
    rest, is_alone = deque(tasks), False
    while rest:
        try:
            with closing(_in_pool(work, [rest[0]] if is_alone else list(rest), size)) as results:
                for result in results:
                    rest.popleft()
                    yield result
            is_alone = False
        except BrokenProcessPool:
            if is_alone:
                yield lost(rest.popleft())
            is_alone = not is_alone


def _in_pool(
    work: Callable[[_Task], _Result], tasks: list[_Task], size: int
) -> Generator[_Result, None, None]:
    forks, others = can_fork(), set(multiprocessing.active_children())
    context = multiprocessing.get_context("fork" if forks else "spawn")
    size, directory = min(size, len(tasks), _MOST_WORKERS), os.curdir if forks else os.getcwd()
    with ExitStack() as stack:
        try:
            with nullcontext() if forks else _away_from_the_project():
                pool = ProcessPoolExecutor(size, context, _prepare_worker, (directory,))
                stack.callback(pool.shutdown, cancel_futures=True)
                with held_signals():  # The pool's threads inherit this, and so take no signal.
                    futures = deque(pool.submit(_interruptibly, work, task) for task in tasks)
        except (NotImplementedError, OSError):  # The system has no semaphores, or no processes.
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
                worker.join()
            yield from map(work, tasks)
            return
        while futures:
            yield futures.popleft().result()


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


def _prepare_worker(directory: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    release_signals()
    os.chdir(directory)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _interruptibly(work: Callable[[_Task], _Result], task: _Task) -> _Result:
    """Ctrl-C ends a worker only here: the pool would wait for ever for half a result."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return work(task)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
