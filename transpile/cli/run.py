"""`transpile run`: runs a program under the import hook."""

from __future__ import annotations

import argparse

from transpile.cli.errors import fail
from transpile.cli.options import Commands, add_command, add_enable, add_program, program_of
from transpile.errors import UsageError


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = add_command(
        commands,
        "run",
        "run a program under the import hook",
        "The program and the named packages are rewritten as they load. No file changes.",
        usage="%(prog)s [-h] [OPTION]... (SCRIPT | -m MODULE) [ARG ...]",
    )
    parser.add_argument(
        "--package",
        action="append",
        default=[],
        dest="packages",
        metavar="NAME",
        help="a package or module to rewrite; may be repeated",
    )
    parser.add_argument(
        "--patch-torch",
        action="store_true",
        help="make every torch.compile and Module.compile in the program transpile.compile",
    )
    add_enable(parser)
    add_program(parser)
    return parser


def run(options: argparse.Namespace) -> int:
    from transpile.hook.finder import checked_request
    from transpile.hook.program import run_program

    try:
        request = checked_request(options.packages, options.enable)
    except ValueError as error:
        return fail(str(error))
    request = request._replace(program=True, patches_torch=options.patch_torch)
    try:
        target, *arguments = program_of(options)
        run_program(target, arguments, options.is_module, [request])
    except UsageError as error:
        return fail(str(error))
    return 0
