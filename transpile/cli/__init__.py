"""The `transpile` command line.

Each command is one module, with `add_parser` and `run`. All of them load at every start, so they
import torch, the engine and other slow modules only when they run.
"""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Callable, Sequence

from transpile.cli.errors import cut_short, fail
from transpile.cli.parser import command_parser
from transpile.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    options = command_parser().parse_args(argv)
    carry_out: Callable[[argparse.Namespace], int] = options.run
    if options.command == "run":  # The program's streams and exceptions are its own.
        return carry_out(options)
    # Python gives None for a stream that was closed at the start.
    sys.stderr = sys.stderr or io.StringIO()
    if sys.stdout is None:
        return fail("standard output is closed")
    try:
        return carry_out(options)
    except UsageError as error:
        return fail(str(error))
    except (KeyboardInterrupt, OSError) as error:
        return cut_short(error)
