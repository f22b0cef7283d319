"""Arguments that several commands share."""

from __future__ import annotations

import argparse
import importlib.util
import os
from typing import TypeAlias

from transpile.errors import UsageError

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_command(
    commands: Commands, name: str, summary: str, details: str, usage: str | None = None
) -> argparse.ArgumentParser:
    description = f"{summary.capitalize()}. {details}"
    return commands.add_parser(
        name, help=summary, description=description, usage=usage, allow_abbrev=False
    )


def add_enable(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--enable",
        action="extend",
        type=lambda names: [name.strip() for name in names.split(",")],
        default=[],
        metavar="RULE",
        help="turn on an opt-in rule, at its stated cost; may be repeated or comma-separated",
    )


def add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", action="store_true", dest="is_module", help="run a module, as python -m does"
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def program_of(options: argparse.Namespace) -> list[str]:
    """The script or module, and then its arguments."""
    words: list[str] = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise UsageError("name a script to run, or a module with -m")
    return words


def add_stop_after(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stop-after",
        type=int,
        default=100,
        metavar="N",
        help="stop the script after N unused calls in a row, or never if 0 (default: 100)",
    )


def check_recording(options: argparse.Namespace) -> None:
    """For a command that records a script's models, before it spends seconds on loading torch."""
    target = program_of(options)[0]
    if not options.is_module and not os.path.isfile(target):
        problem = "it is a directory" if os.path.isdir(target) else "no such file"
        raise UsageError(f"cannot run {target}: {problem}")
    if options.calls < 1:
        raise UsageError("--calls must be at least 1")
    if options.stop_after < 0:
        raise UsageError("--stop-after must be at least 0")
    if not importlib.util.find_spec("torch"):
        raise UsageError(f"{options.command} needs torch, which is not installed")
