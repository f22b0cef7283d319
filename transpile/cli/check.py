"""`transpile check`: reports the graph breaks in source files. `fix` shares its options and run."""

from __future__ import annotations

import argparse
import atexit
import gc
import sys
from pathlib import Path

from transpile.cli.errors import cut_short
from transpile.cli.options import Commands, add_command, add_enable
from transpile.errors import UsageError
from transpile.gc_tuning import rare_collections


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = add_command(
        commands,
        "check",
        "report which graph breaks can be repaired, and write nothing",
        "Exits with 0 if there is nothing to fix, 1 if there is, and 2 after an error.",
    )
    add_options(parser)
    parser.set_defaults(mode="check")
    return parser


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths",
        nargs="*",
        metavar="PATH",
        help="files and directories, or - for standard input (default: .)",
    )
    add(
        "--from",
        dest="report",
        metavar="REPORT.json",
        help="take only the graph breaks in this report from `explain --json`",
    )
    add(
        "--plain",
        action=argparse.BooleanOptionalAction,
        help="use only torch, not transpile.runtime; each finding names what that assumes",
    )
    add(
        "--show-refused",
        action=argparse.BooleanOptionalAction,
        help="list what is not repaired, why, and what to change by hand (check does by default)",
    )
    add_enable(parser)
    add(
        "--output-format",
        choices=("text", "json", "github", "sarif"),
        default="text",
        help="how to print the findings (default: text)",
    )
    add(
        "--jobs",
        type=_positive,
        dest="workers",
        metavar="N",
        help="processes to use (default: one for each core, if there is enough work)",
    )
    add(
        "--no-cache",
        action="store_false",
        dest="use_cache",
        help="neither read nor write the cache of results",
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def run(options: argparse.Namespace) -> int:
    paths = _paths(options)
    atexit.register(gc.freeze)  # Spares Python a last collection, of all that the rewriter loaded.
    with rare_collections():
        from transpile.codemod.runner import Options, Run

        codemod = Run(paths, Options(*(getattr(options, field) for field in Options._fields)))
        try:
            return codemod.finish()
        except (KeyboardInterrupt, OSError) as error:
            return cut_short(error, f"; {codemod.state_of_files()}", writes=options.mode == "fix")


def _paths(options: argparse.Namespace) -> list[Path] | None:
    """None for standard input. Raises UsageError for arguments that do not go together."""
    stdin = "-" in options.paths
    if stdin and len(options.paths) > 1:
        raise UsageError("'-' (standard input) cannot be combined with other paths")
    if stdin and options.report is not None:
        raise UsageError("'-' (standard input) cannot be combined with --from")
    if stdin and sys.stdin is None:
        raise UsageError("standard input is closed")
    # Likely an unset shell variable, and Path would read it as ".".
    if "" in (*options.paths, options.report):
        raise UsageError("a path is empty")
    prints_code = options.mode == "diff" or (options.mode == "fix" and stdin)
    if prints_code and options.output_format != "text":
        raise UsageError(
            "--output-format needs standard output, which --diff and `fix -` use for code"
        )
    return None if stdin else [Path(path) for path in options.paths or ["."]]
