"""`transpile explain`: runs a script, and measures its models' graph breaks and recompilations."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from transpile.cli.options import (
    Commands,
    add_command,
    add_enable,
    add_program,
    add_stop_after,
    check_recording,
    program_of,
)
from transpile.errors import UsageError


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = add_command(
        commands,
        "explain",
        "run a script, and measure its graph breaks before and after repair",
        "It also reports what recompiles. No file changes. Exits with 0, with 1 if a repair changes"
        " a result or the baseline is exceeded, and with 2 after an error. Options go before"
        " SCRIPT.",
        usage="%(prog)s [-h] [OPTION]... (SCRIPT | -m MODULE) [ARG ...]",
    )
    add = parser.add_argument
    add("--json", metavar="FILE", help="save the report, for --baseline and for fix --from")
    add("--html", metavar="FILE", help="save one page that draws the graphs beside the diff")
    add(
        "--baseline",
        metavar="FILE",
        help="exit with 1 on a break, a compilation or a recompile limit beyond this saved report",
    )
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
        help="calls of each model to compare, in training and in evaluation each (default: 3)",
    )
    add_stop_after(parser)
    add_enable(parser)
    add_program(parser)
    return parser


def run(options: argparse.Namespace) -> int:
    """Checks all arguments first, so that no long run ends in a typing error."""
    from transpile.hook.loader import checked_opt_ins
    from transpile.saved_report import read_report

    check_recording(options)
    if "" in (options.json, options.html, options.baseline):
        raise UsageError("a path is empty")
    json, html = (_output(name, program_of(options)[0]) for name in (options.json, options.html))
    if json and json == html:
        raise UsageError("--json and --html name the same file")
    try:
        checked_opt_ins(options.enable)
    except ValueError as error:
        raise UsageError(error) from None
    baseline = read_report(Path(options.baseline)) if options.baseline else None
    from transpile.cli.explain_report import ExplainRun

    return ExplainRun(options, json, html, baseline).run()


def _output(name: str | None, script: str) -> Path | None:
    """Absolute, since the script may change the working directory."""
    if name is None:
        return None
    path = Path(os.path.abspath(name))
    # As in `explain --json train.py config.yaml`, where the file's name was left out.
    if path.suffix == ".py" or os.path.realpath(path) == os.path.realpath(script):
        raise UsageError(f"will not write a report over the source file {name}")
    if name == "-":
        raise UsageError("name a file, since standard output carries the script's output")
    if path.is_dir():
        raise UsageError(f"cannot write {name}: it is a directory")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {name}: its directory does not exist")
    return path
