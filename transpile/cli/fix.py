"""`transpile fix`: the run of `check`, with the repairs written to the files."""

from __future__ import annotations

import argparse

from transpile.cli import check
from transpile.cli.options import Commands, add_command

run = check.run


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = add_command(
        commands, "fix", "rewrite files in place", "Exits with 0, or 2 after an error."
    )
    check.add_options(parser)
    parser.add_argument(
        "--diff",
        action="store_const",
        dest="mode",
        const="diff",
        default="fix",
        help="print the changes, and write nothing",
    )
    return parser
