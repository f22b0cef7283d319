"""The `transpile` command.

Each subcommand imports what it needs when it runs: `run` must not load the rewriter.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from transpile.usage import command_parser

_ERROR = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    options = command_parser().parse_args(argv)
    if options.command == "run":
        return _run(options)  # The program's own exceptions are not ours to handle.
    others = {"explain": _explain, "graph": _graph, "rules": _rules, "vendor": _vendor}
    command = others.get(options.command, _codemod)
    try:
        return command(options)
    except KeyboardInterrupt:
        files = "; each file is either wholly fixed or untouched" if command is _codemod else ""
        _fail(f"interrupted{files}")
        return _INTERRUPTED
    except OSError as error:  # Source files have their own handling, so this is mostly the output.
        # Python flushes standard output at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError) and getattr(options, "mode", None) != "fix":
            return _ERROR  # As after `| head`: the reader has all that it wants.
        return _fail(f"stopped early: {error}")


def _codemod(options: argparse.Namespace) -> int:
    from transpile.codemod import command
    from transpile.engine.registry import RuleError, check_enable
    from transpile.saved_report import ReportError
    from transpile.settings import SettingsError

    stdin = "-" in options.paths
    if stdin and len(options.paths) > 1:
        return _fail("'-' (standard input) cannot be combined with other paths")
    if stdin and options.report is not None:
        return _fail("'-' (standard input) cannot be combined with --from")
    # Likely an unset shell variable, and Path would read it as ".".
    if "" in (*options.paths, options.report):
        return _fail("a path is empty")
    paths = options.paths or ([] if options.report else ["."])
    try:
        check_enable(options.enable)
    except (RuleError, ValueError) as error:
        return _fail(str(error))
    try:
        return command.run(
            None if stdin else [Path(path) for path in paths],
            options.mode,
            plain=options.plain,
            show_refused=options.show_refused,
            enable=options.enable,
            report=Path(options.report) if options.report else None,
        )
    except (ReportError, SettingsError) as error:
        return _fail(str(error))


def _explain(options: argparse.Namespace) -> int:
    from transpile.explaining.arguments import UsageError, request_from
    from transpile.hook.program import LaunchError

    try:
        request = request_from(options)  # Before torch is loaded, which takes seconds.
        from transpile.explaining import command

        return command.run(request)
    except (LaunchError, UsageError) as error:
        return _fail(str(error))


def _graph(options: argparse.Namespace) -> int:
    from transpile.explaining.arguments import UsageError, script_from
    from transpile.hook.program import LaunchError

    try:
        script = script_from(options, "run")
        if not importlib.util.find_spec("torch"):
            raise UsageError("graph needs torch, which is not installed")
        from transpile.graph import command

        return command.run(script, options)
    except (LaunchError, UsageError) as error:
        return _fail(str(error))


def _rules(options: argparse.Namespace) -> int:
    from transpile.engine.registry import RuleError, load_rules
    from transpile.settings import suggestion

    try:
        rules = {rule.name: rule for rule in load_rules()}
    except RuleError as error:
        return _fail(str(error))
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
            parts.append(f"By hand, where a site stays: {rule.advice}.")
        print(*parts, sep="\n\n", flush=True)
    else:
        return _fail(f"unknown rule {options.name!r}{suggestion(options.name, rules)}")
    return 0


def _vendor(options: argparse.Namespace) -> int:
    from transpile.vendor import VendorError, vendor

    if not options.directory:
        return _fail("a path is empty")
    try:
        print(vendor(Path(options.directory)), flush=True)
    except VendorError as error:
        return _fail(str(error))
    return 0


def _run(options: argparse.Namespace) -> int:
    from transpile.hook.program import LaunchError, run_program

    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        return _fail("name a script to run, or a module with -m")
    try:
        run_program(
            words[0],
            words[1:],
            is_module=options.is_module,
            packages=options.packages,
            enable=options.enable,
        )
    except LaunchError as error:
        return _fail(str(error))
    return 0


def _fail(message: str) -> int:
    print(f"transpile: {message}", file=sys.stderr)
    return _ERROR
