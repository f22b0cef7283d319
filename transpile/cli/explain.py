"""`transpile explain`: runs a script, and measures the graph breaks of its models."""

from __future__ import annotations

import argparse

from transpile.cli.errors import fail
from transpile.cli.options import Commands, add_command, add_enable, add_program, add_stop_after


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = add_command(
        commands,
        "explain",
        "run a script, and measure its graph breaks before and after repair",
        "No file changes. Exits with 0, with 1 if a break is new or a repair changes a result, and"
        " with 2 after an error. Options go before SCRIPT.",
        usage="%(prog)s [-h] [OPTION]... (SCRIPT | -m MODULE) [ARG ...]",
    )
    add = parser.add_argument
    add("--json", metavar="FILE", help="save the report, for --baseline and for fix --from")
    add("--html", metavar="FILE", help="save one page that draws the graphs beside the diff")
    add("--baseline", metavar="FILE", help="exit with 1 if a break is not in this saved report")
    add("--latency", action="store_true", help="time each model before and after")
    add(
        "--backend",
        metavar="NAME",
        help="default: the one that the script names, or aot_eager, or inductor with --latency",
    )
    add(
        "--calls",
        type=int,
        default=3,
        metavar="N",
        help="calls of each model to use, in training and in evaluation each (default: 3)",
    )
    add_stop_after(parser)
    add_enable(parser)
    add_program(parser)
    return parser


def run(options: argparse.Namespace) -> int:
    from transpile.cli.explain_arguments import request_from
    from transpile.hook.program import LaunchError

    request = request_from(options)  # Before torch is loaded, which takes seconds.
    from transpile.cli import explain_report

    try:
        return explain_report.run(request)
    except LaunchError as error:
        return fail(str(error))
