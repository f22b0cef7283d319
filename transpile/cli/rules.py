"""`transpile rules`: lists the rules, or shows one."""

from __future__ import annotations

import argparse

from transpile.cli.errors import fail
from transpile.cli.options import Commands, add_command


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = add_command(
        commands, "rules", "list the rules, or show one", "A rule is shown with its example."
    )
    parser.add_argument("name", nargs="?", metavar="NAME", help="the rule to show")
    return parser


def run(options: argparse.Namespace) -> int:
    from transpile.engine.registry import load_rules
    from transpile.settings import suggestion

    rules = {rule.name: rule for rule in load_rules()}
    if options.name is None:
        width = max(map(len, rules))
        for name in sorted(rules):
            rule = rules[name]
            mark = "[opt-in] " if rule.cost else "[explains] " if rule.only_explains else ""
            print(f"{name:{width}}  {mark}{rule.summary}", flush=True)
    elif options.name in rules:
        rule = rules[options.name]
        parts = [f"{rule.name}: {rule.doc.strip()}"]
        if rule.cost:
            parts.append(f"Off unless you pass --enable {rule.name}. Cost: {rule.cost}.")
        if rule.advice:
            parts.append(f"By hand, where a site is not repaired: {rule.advice}.")
        print(*parts, sep="\n\n", flush=True)
    else:
        return fail(f"unknown rule {options.name!r}{suggestion(options.name, rules)}")
    return 0
