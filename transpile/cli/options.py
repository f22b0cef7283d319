"""Arguments that several commands share."""

from __future__ import annotations

import argparse
from typing import TypeAlias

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


def add_stop_after(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stop-after",
        type=int,
        default=100,
        metavar="N",
        help="stop the script after N unused calls in a row, or never if 0 (default: 100)",
    )
