"""The arguments and the help of the `transpile` command."""

from __future__ import annotations

import argparse
from typing import NoReturn

from transpile.terminal import escape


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

    graph = add(
        "graph",
        "show a model's graph before and after the passes",
        "Takes a script that calls a model, or a saved exported program. No file changes. Exits"
        " with 0, with 1 if a pass changes a result, and with 2 after an error. Options go first.",
        usage="%(prog)s [-h] [OPTION]... (PROGRAM.pt2 | SCRIPT | -m MODULE) [ARG ...]",
    )
    _add_graph_options(graph)

    rules = add("rules", "list the rules, or show one", "A rule is shown with its example.")
    rules.add_argument("name", nargs="?", metavar="NAME", help="the rule to show")

    vendor = add(
        "vendor",
        "copy the runtime into a project",
        "Rewritten code then needs no transpile. Run it again to update the copy.",
    )
    vendor.add_argument("directory", metavar="DIR", help="the package that is to hold the copy")

    completion = add(
        "completion",
        "print a script that completes commands in a shell",
        "Save it where the shell looks for completions.",
    )
    completion.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell to write for")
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
    parser.add_argument(
        "--output-format",
        choices=("text", "json", "github", "sarif"),
        default="text",
        help="how to print the findings (default: text)",
    )
    parser.add_argument(
        "--jobs",
        type=_positive,
        dest="workers",
        metavar="N",
        help="processes to use (default: one for each core, if there is enough work)",
    )
    parser.add_argument(
        "--no-cache",
        action="store_false",
        dest="use_cache",
        help="neither use nor save the results of other runs",
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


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
    _add_stop_after(parser)
    _add_enable(parser)
    _add_program(parser)


def _add_graph_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--fast-math", action="store_true", help="also use laws that are not exact")
    add("--verify", action="store_true", help="run the graph after each pass, and compare")
    add("--decompositions", choices=("none", "core", "lowering"), help="decompose by this preset")
    _add_stop_after(parser)
    _add_program(parser)
    parser.set_defaults(calls=1)


def _add_stop_after(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stop-after",
        type=int,
        default=100,
        metavar="N",
        help="stop the script after N unused calls in a row, or never if 0 (default: 100)",
    )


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
