"""`transpile run`: runs a program under the import hook."""

from __future__ import annotations

import argparse

from transpile.cli.errors import fail
from transpile.cli.options import Commands, add_command, add_enable, add_program


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = add_command(
        commands,
        "run",
        "run a program under the import hook",
        "The program and the named packages are rewritten as they load. No file changes.",
        usage="%(prog)s [-h] [--package NAME]... [--enable RULE]... (SCRIPT | -m MODULE) [ARG ...]",
    )
    parser.add_argument(
        "--package",
        action="append",
        default=[],
        dest="packages",
        metavar="NAME",
        help="a package or module to rewrite; may be repeated",
    )
    add_enable(parser)
    add_program(parser)
    return parser


def run(options: argparse.Namespace) -> int:
    from transpile.hook.program import LaunchError, run_program

    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        return fail("name a script to run, or a module with -m")
    try:
        run_program(
            words[0],
            words[1:],
            is_module=options.is_module,
            packages=options.packages,
            enable=options.enable,
        )
    except LaunchError as error:
        return fail(str(error))
    return 0
