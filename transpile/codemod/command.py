"""One run of `check` or `fix`, from paths to exit status."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from transpile.codemod.diff import unified_diff
from transpile.codemod.discovery import Tree, discover
from transpile.codemod.job import Job, unreadable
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
) -> int:
    """Works on `paths`, or on standard input if that is None.

    `plain` overrides the setting, and `enable` adds to it. `show_refused` is by default on for
    `check` alone.

    Raises SettingsError or RuleError, and then has written nothing.
    """
    stdin = paths is None
    tree = Tree({_STDIN: SettingsFinder().for_path(_STDIN)}) if paths is None else discover(paths)
    jobs = _plan(tree, plain, enable)

    # Standard output stays clean whenever it carries code.
    prints_code = mode == "diff" or (mode == "fix" and stdin)
    show_refused = mode == "check" if show_refused is None else show_refused
    report = Report(sys.stderr if prints_code else sys.stdout, show_refused=show_refused)
    for directory, error in tree.unreadable:
        report.add(unreadable(directory, error))
    for job in jobs:
        outcome = job.run_on(sys.stdin.buffer.read()) if stdin else job.run(write=mode == "fix")
        report.add(outcome)
        if mode == "diff" and outcome.changed:
            _emit(unified_diff(job.path, outcome.old, outcome.new, colour=wants_colour(sys.stdout)))
        elif mode == "fix" and stdin:
            _emit(outcome.new)
    report.summarise(applied=mode == "fix", excluded=len(tree.excluded))

    if report.failed:
        return 2
    return 1 if mode == "check" and report.changed else 0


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
        )
        for path, settings in tree.files.items()
    ]


def _emit(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
