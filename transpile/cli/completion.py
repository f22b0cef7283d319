"""`transpile completion`: prints a shell completion script."""

from __future__ import annotations

import argparse

from transpile.cli.options import Commands, add_command

_FILES = {"baseline", "html", "json", "paths", "program", "report"}


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = add_command(
        commands,
        "completion",
        "print a script that completes commands in a shell",
        "Save it where the shell looks for completions.",
    )
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell to write for")
    parser.set_defaults(commands=commands.choices)
    return parser


def run(options: argparse.Namespace) -> int:
    import shtab

    from transpile.engine.registry import load_rules

    rules = load_rules()
    for action in (action for one in options.commands.values() for action in one._actions):
        if action.dest == "enable":
            action.choices = [rule.name for rule in rules if rule.cost]
        elif action.dest == "name":
            action.choices = [rule.name for rule in rules]
        elif action.dest == "directory":
            vars(action).update(complete=shtab.DIRECTORY)
        elif action.dest in _FILES:
            # shtab passes over an argument that the help hides.
            is_hidden = action.help == argparse.SUPPRESS
            vars(action).update(complete=shtab.FILE, help=action.dest if is_hidden else action.help)
    print(shtab.complete(options.root_parser, options.shell), flush=True)
    return 0
