"""The `transpile` command.

Each subcommand imports what it needs when it runs: `run` must not load the rewriter.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

_ERROR = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    options = _parser().parse_args(argv)
    if options.command == "run":
        return _run(options)  # The program's own exceptions are not ours to handle.
    command = {"explain": _explain, "rules": _rules}.get(options.command, _codemod)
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


class _Version(argparse.Action):
    """Unlike argparse's own action, looks the version up only when asked for it."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"transpile {version('transpile')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="transpile",
        description="Repair torch.compile graph breaks by rewriting Python source.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(
        name: str, summary: str, details: str, usage: str | None = None
    ) -> argparse.ArgumentParser:
        description = f"{summary.capitalize()}. {details}"
        return commands.add_parser(
            name, help=summary, description=description, usage=usage, allow_abbrev=False
        )

    check = add(
        "check",
        "report what can be fixed and what stays, and write nothing",
        "Exits with 0 if there is nothing to fix, 1 if there is, and 2 after an error.",
    )
    _add_codemod_options(check)
    check.set_defaults(mode="check")

    fix = add("fix", "rewrite files in place", "Exits with 0, or 2 after an error.")
    _add_codemod_options(fix)
    fix.add_argument(
        "--diff",
        action="store_const",
        dest="mode",
        const="diff",
        default="fix",
        help="print the changes, and write nothing",
    )

    run = add(
        "run",
        "run a program under the import hook",
        "The program and the named packages are rewritten as they load. No file changes.",
        usage="%(prog)s [-h] [--package NAME]... [--enable RULE]... (SCRIPT | -m MODULE) [ARG ...]",
    )
    run.add_argument(
        "--package",
        action="append",
        default=[],
        dest="packages",
        metavar="NAME",
        help="a package or module to rewrite; may be repeated",
    )
    _add_enable(run)
    _add_program(run)

    explain = add(
        "explain",
        "run a script, and measure its graph breaks before and after repair",
        "No file changes. Exits with 0, with 1 if a break is new or a repair changes a result, and"
        " with 2 after an error. Options go before SCRIPT.",
        usage="%(prog)s [-h] [OPTION]... (SCRIPT | -m MODULE) [ARG ...]",
    )
    _add_explain_options(explain)

    rules = add("rules", "list the rules, or show one", "A rule is shown with its example.")
    rules.add_argument("name", nargs="?", metavar="NAME", help="the rule to show")
    return parser


def _add_codemod_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="files and directories, or - for standard input (default: .)",
    )
    parser.add_argument(
        "--from",
        dest="report",
        metavar="REPORT.json",
        help="take only the sites that broke in this report from `explain --json`",
    )
    parser.add_argument(
        "--plain",
        action=argparse.BooleanOptionalAction,
        help="use only torch, not transpile.runtime; each finding names what that assumes",
    )
    parser.add_argument(
        "--show-refused",
        action=argparse.BooleanOptionalAction,
        help="list the sites left alone, why, and what to change by hand (check does by default)",
    )
    _add_enable(parser)


def _add_explain_options(parser: argparse.ArgumentParser) -> None:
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
    add(
        "--stop-after",
        type=int,
        default=100,
        metavar="N",
        help="stop the script after N unused calls in a row, or never if 0 (default: 100)",
    )
    _add_enable(parser)
    _add_program(parser)


def _add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", action="store_true", dest="is_module", help="run a module, as python -m does"
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _add_enable(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--enable",
        action="extend",
        type=lambda names: [name.strip() for name in names.split(",")],
        default=[],
        metavar="RULE",
        help="turn on an opt-in rule, at its stated cost; may be repeated or comma-separated",
    )
