"""Buffers the messages of a graph that may be rolled back, as Python would write them again."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable


class Messages:
    """Inside a `with`, messages wait for its end, or for a guard that fails."""

    def __init__(self) -> None:
        self.waiting: list[Callable[[], None]] = []
        self.has_raised = False
        """Whether a guard or a message has, and so the program itself."""
        self.is_holding = True

    def __enter__(self) -> Messages:
        self._outer, _current.messages = _current.messages, self
        return self

    def __exit__(self, *_: object) -> None:
        _current.messages = self._outer
        self.write()

    def write(self) -> None:
        waiting, self.waiting = self.waiting, []
        for write in waiting:
            write()


class _Current(threading.local):
    messages: Messages | None = None


_current = _Current()


def release() -> None:
    """Once the call can no longer be undone."""
    if _current.messages:
        _current.messages.is_holding = False


def run(is_message: bool, action: Callable[..., None], *args: object) -> None:
    if (messages := _current.messages) is None:
        action(*args)
    elif is_message and messages.is_holding:
        messages.waiting.append(functools.partial(action, *args))
    else:
        try:
            messages.write()
            action(*args)
        except BaseException:
            messages.has_raised = True
            raise
