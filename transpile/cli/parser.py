"""The argument parser, put together from the commands."""

from __future__ import annotations

import argparse
from typing import NoReturn

from transpile.cli import check, completion, explain, fix, graph, rules, run, vendor
from transpile.terminal import escape

_COMMANDS = check, fix, run, explain, graph, rules, vendor, completion


class _Version(argparse.Action):
    """Unlike argparse's own action, looks the version up only when asked for it."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"transpile {version('transpile')}")
        parser.exit()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """It may quote a file name that a wildcard or pre-commit has passed."""
        super().error(escape(message))


def command_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="transpile",
        description="Repair torch.compile graph breaks by rewriting Python source.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(commands).set_defaults(run=command.run, root_parser=parser)
    return parser
