"""`transpile graph`: shows a model's FX graphs before and after the passes."""

from __future__ import annotations

import argparse

from transpile.cli.options import (
    Commands,
    add_command,
    add_program,
    add_stop_after,
    check_recording,
)


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = add_command(
        commands,
        "graph",
        "show a model's graph before and after the passes",
        "Takes a script that calls a model, or a saved exported program. No file changes. Exits"
        " with 0, with 1 if a pass changes a result, and with 2 after an error. Options go first.",
        usage="%(prog)s [-h] [OPTION]... (PROGRAM.pt2 | SCRIPT | -m MODULE) [ARG ...]",
    )
    add = parser.add_argument
    add("--fast-math", action="store_true", help="also use identities that are not exact")
    add("--verify", action="store_true", help="run the graph after each pass, and compare")
    add("--decompositions", choices=("none", "core", "lowering"), help="decompose by this preset")
    add_stop_after(parser)
    add_program(parser)
    parser.set_defaults(calls=1)
    return parser


def run(options: argparse.Namespace) -> int:
    check_recording(options)
    from transpile.cli import graph_report

    return graph_report.run(options)
