"""Error messages and exit statuses."""

from __future__ import annotations

import io
import os
import sys
from typing import TextIO

from transpile.terminal import print_line

ERROR = 2
_INTERRUPTED = 130


def fail(message: str) -> int:
    try:
        print_line(sys.stderr or io.StringIO(), (f"transpile: {message}", None))
    except OSError:  # The status must still tell an error from a finding.
        _discard(sys.stderr)
    return ERROR


def cut_short(error: KeyboardInterrupt | OSError, state: str = "", *, writes: bool = False) -> int:
    """`state` ends the message. `writes` says that the command changes files."""
    if isinstance(error, KeyboardInterrupt):
        fail(f"interrupted{state}")
        return _INTERRUPTED
    _discard(sys.stdout)  # Source files have their own handling, so this is mostly the output.
    if isinstance(error, BrokenPipeError) and not writes:
        return ERROR  # As after `| head`: the reader has all that it wants.
    return fail(f"stopped early: {error}{state}")


def _discard(stream: TextIO) -> None:
    """Python flushes it at exit, which would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
