"""One run of `check` or `fix`, from paths to exit status."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from transpile.codemod.diff import unified_diff
from transpile.codemod.discovery import Tree, discover
from transpile.codemod.job import Job, unreadable
from transpile.codemod.measured import sort_out
from transpile.codemod.report import Report
from transpile.codemod.scripted import scripted_across
from transpile.codemod.terminal import wants_colour
from transpile.engine.registry import load_rules
from transpile.settings import SettingsFinder

_STDIN = Path("<stdin>")


def run(
    paths: Sequence[Path] | None,
    mode: Literal["check", "diff", "fix"],
    *,
    plain: bool | None,
    show_refused: bool | None,
    enable: Sequence[str] = (),
    report: Path | None = None,
) -> int:
    """Works on `paths`, or on standard input if that is None.

    `plain` overrides the setting, and `enable` adds to it. `show_refused` is by default on for
    `check` and with `report`. That is a file from `explain`, which names the sites to take.

    Raises SettingsError, RuleError or ReportError, and then has written nothing.
    """
    stdin = paths is None
    if paths is None:
        tree = Tree({_STDIN: SettingsFinder().for_path(_STDIN)})
    else:
        tree = discover(paths or [Path(".")])
    measured, elsewhere = sort_out(report, tree) if report else ({}, [])
    jobs = _plan(tree, plain, enable)
    if report:
        # A path that names no file is still an error.
        jobs = [
            replace(job, measured=measured.get(job.path))
            for job in jobs
            if job.path in measured or not job.path.exists()
        ]

    # Standard output stays clean whenever it carries code.
    prints_code = mode == "diff" or (mode == "fix" and stdin)
    if show_refused is None:
        show_refused = mode == "check" or report is not None
    output = Report(sys.stderr if prints_code else sys.stdout, show_refused=show_refused)
    for directory, error in tree.unreadable:
        output.add(unreadable(directory, error))
    for job in jobs:
        outcome = job.run_on(sys.stdin.buffer.read()) if stdin else job.run(write=mode == "fix")
        output.add(outcome)
        if mode == "diff" and outcome.changed:
            _emit(unified_diff(job.path, outcome.old, outcome.new, colour=wants_colour(sys.stdout)))
        elif mode == "fix" and stdin:
            _emit(outcome.new)
    output.add_left(elsewhere)
    output.summarise(
        applied=mode == "fix",
        excluded=0 if report else len(tree.excluded),
        if_empty="The report has no breaks to fix" if report else "No Python files found",
    )

    if output.failed:
        return 2
    return 1 if mode == "check" and output.changed else 0


def _plan(tree: Tree, plain: bool | None, enable: Sequence[str]) -> list[Job]:
    rules = [rule.name for rule in load_rules()]
    opt_in = [rule.name for rule in load_rules() if rule.cost]
    for settings in tree.files.values():
        settings.check_rules(rules, opt_in)
    scripted = scripted_across(tree)
    return [
        Job(
            path,
            plain=settings.plain if plain is None else plain,
            line_length=settings.line_length,
            ignore=settings.ignore,
            keep=(*settings.kept(path), *sorted(scripted[path])),
            enable=(*settings.enable, *enable),
            vendored_in=settings.vendored_in,
        )
        for path, settings in tree.files.items()
    ]


def _emit(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
