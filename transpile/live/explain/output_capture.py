"""Captures what a model prints, logs and warns."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any, TextIO
from unittest import mock

import torch

from transpile.runtime._private.frames import never_compiled_alone

_COMPILER_LOGGERS = ("torch", "transpile", "filelock")


class Transcript:
    """The messages of one thread. Other threads are heard as usual."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._thread = threading.get_ident()

    def take(self) -> str:
        text, self._parts = "".join(self._parts), []
        return text

    @never_compiled_alone
    def swallows(self, text: str) -> bool:
        if threading.get_ident() != self._thread:
            return False
        if not torch.compiler.is_compiling():
            self._parts.append(text)
        return True


class _Stream:
    def __init__(self, transcript: Transcript, real: TextIO) -> None:
        self._transcript, self._real = transcript, real

    @never_compiled_alone
    def write(self, text: str) -> int:
        return len(text) if self._transcript.swallows(text) else self._real.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


@contextlib.contextmanager
def captured_output() -> Iterator[Transcript]:
    transcript = Transcript()
    handle, show = logging.Logger.callHandlers, warnings.showwarning

    @never_compiled_alone
    def handle_instead(logger: logging.Logger, record: logging.LogRecord) -> None:
        if logger.name.partition(".")[0] in _COMPILER_LOGGERS:
            is_taken = not os.environ.get("TORCH_LOGS") and transcript.swallows("")
        else:
            is_taken = transcript.swallows(f"{record.levelname} {_text(record)}\n")
        if not is_taken:
            handle(logger, record)

    @never_compiled_alone
    def show_instead(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if not transcript.swallows(f"{category.__name__}: {message}\n"):
            show(message, category, *place)

    with (
        contextlib.redirect_stdout(_Stream(transcript, sys.stdout)),
        contextlib.redirect_stderr(_Stream(transcript, sys.stderr)),
        warnings.catch_warnings(),
        # Handlers hold streams and files of their own, so they must not get the record at all.
        mock.patch.object(logging.Logger, "callHandlers", handle_instead),
    ):
        warnings.simplefilter("always")
        warnings.showwarning = show_instead  # type: ignore[assignment]
        yield transcript


@never_compiled_alone
def _text(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except (TypeError, ValueError):  # Logging, too, goes on after a bad format.
        return str(record.msg)
