"""The `transpile` command.

Each subcommand imports what it needs when it runs: `run` must not load the rewriter.
"""

from __future__ import annotations

import argparse
import atexit
import gc
import importlib.util
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from transpile.cli.arguments import command_parser
from transpile.gc_tuning import rare_collections
from transpile.terminal import print_encodable, print_line

_ERROR = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    options = command_parser().parse_args(argv)
    if options.command == "run":
        return _run(options)  # The program's own exceptions are not ours to handle.
    # Python gives None for a stream that was closed at the start.
    sys.stderr = sys.stderr or io.StringIO()
    if sys.stdout is None:
        return _fail("standard output is closed")
    others = {
        "completion": _completion,
        "explain": _explain,
        "graph": _graph,
        "rules": _rules,
        "vendor": _vendor,
    }
    try:
        return others.get(options.command, _codemod)(options)
    except (KeyboardInterrupt, OSError) as error:
        return _cut_short(error, options)


def _cut_short(
    error: KeyboardInterrupt | OSError, options: argparse.Namespace, state: str = ""
) -> int:
    if isinstance(error, KeyboardInterrupt):
        _fail(f"interrupted{state}")
        return _INTERRUPTED
    _give_up(sys.stdout)  # Source files have their own handling, so this is mostly the output.
    if isinstance(error, BrokenPipeError) and getattr(options, "mode", None) != "fix":
        return _ERROR  # As after `| head`: the reader has all that it wants.
    return _fail(f"stopped early: {error}{state}")


def _codemod(options: argparse.Namespace) -> int:
    stdin = "-" in options.paths
    if stdin and len(options.paths) > 1:
        return _fail("'-' (standard input) cannot be combined with other paths")
    if stdin and options.report is not None:
        return _fail("'-' (standard input) cannot be combined with --from")
    if stdin and sys.stdin is None:
        return _fail("standard input is closed")
    # Likely an unset shell variable, and Path would read it as ".".
    if "" in (*options.paths, options.report):
        return _fail("a path is empty")
    prints_code = options.mode == "diff" or (options.mode == "fix" and stdin)
    if prints_code and options.output_format != "text":
        return _fail("--output-format needs standard output, which --diff and `fix -` use for code")
    atexit.register(gc.freeze)  # Spares Python a last collection, of all that the rewriter loaded.
    with rare_collections():
        return _rewrite(None if stdin else [Path(p) for p in options.paths or ["."]], options)


def _rewrite(paths: list[Path] | None, options: argparse.Namespace) -> int:
    from transpile.codemod.runner import Options, Run, UsageError
    from transpile.settings import SettingsError

    chosen = Options(
        options.mode,
        plain=options.plain,
        show_refused=options.show_refused,
        enable=options.enable,
        report=Path(options.report) if options.report else None,
        output_format=options.output_format,
        use_cache=options.use_cache,
        workers=options.workers,
    )
    run = Run(paths, chosen)
    try:
        return run.finish()
    except (SettingsError, UsageError) as error:
        return _fail(str(error))
    except (KeyboardInterrupt, OSError) as error:
        return _cut_short(error, options, f"; {run.state_of_files()}")


def _completion(options: argparse.Namespace) -> int:
    from transpile.cli.completion import completion_script
    from transpile.engine.registry import RuleError

    try:
        print(completion_script(options.shell), flush=True)
    except RuleError as error:
        return _fail(str(error))
    return 0


def _explain(options: argparse.Namespace) -> int:
    from transpile.cli.explain_arguments import UsageError, request_from
    from transpile.hook.program import LaunchError

    try:
        request = request_from(options)  # Before torch is loaded, which takes seconds.
        from transpile.cli import explain

        return explain.run(request)
    except (LaunchError, UsageError) as error:
        return _fail(str(error))


def _graph(options: argparse.Namespace) -> int:
    from transpile.cli.explain_arguments import UsageError, script_from
    from transpile.hook.program import LaunchError

    try:
        script = script_from(options, "run")
        if not importlib.util.find_spec("torch"):
            raise UsageError("graph needs torch, which is not installed")
        from transpile.cli import graph

        return graph.run(script, options)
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
    from transpile.cli.vendor import VendorError, vendor

    if not options.directory:
        return _fail("a path is empty")
    try:
        print_encodable(sys.stdout, vendor(Path(options.directory)))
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
    try:
        print_line(sys.stderr or io.StringIO(), (f"transpile: {message}", None))
    except OSError:  # The status must still tell an error from a finding.
        _give_up(sys.stderr)
    return _ERROR


def _give_up(stream: TextIO) -> None:
    """Python flushes it at exit, which would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
