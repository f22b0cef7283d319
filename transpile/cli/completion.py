"""`transpile completion`: a script that completes the command line in a shell."""

from __future__ import annotations

import argparse

import shtab

from transpile.cli.arguments import command_parser
from transpile.engine.registry import load_rules

_FILES = {"baseline", "html", "json", "paths", "program", "report"}


def completion_script(shell: str) -> str:
    """Raises RuleError."""
    parser = command_parser()
    _annotate(parser)
    return shtab.complete(parser, shell)


def _annotate(parser: argparse.ArgumentParser) -> None:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                _annotate(command)
        elif action.dest == "enable":
            action.choices = [rule.name for rule in load_rules() if rule.cost]
        elif action.dest == "name":
            action.choices = [rule.name for rule in load_rules()]
        elif action.dest == "directory":
            vars(action).update(complete=shtab.DIRECTORY)
        elif action.dest in _FILES:
            # shtab passes over an argument that the help hides.
            is_hidden = action.help == argparse.SUPPRESS
            vars(action).update(complete=shtab.FILE, help=action.dest if is_hidden else action.help)
