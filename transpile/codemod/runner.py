"""One run of `check` or `fix`, from paths to exit status."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from transpile.codemod.batch import Batch
from transpile.codemod.files import source_io
from transpile.codemod.files.discovery import Tree, discover
from transpile.codemod.files.ruff_settings import RuffSettings
from transpile.codemod.job import Job, Outcome, unreadable
from transpile.codemod.output.reporter import Report, counted
from transpile.codemod.signals import held_signals
from transpile.codemod.torchscript.search_cache import scripted_in
from transpile.codemod.torchscript.surroundings import with_surroundings
from transpile.errors import UsageError
from transpile.progress import Progress
from transpile.settings import SettingsFinder
from transpile.terminal import harmless, wants_colour

_STDIN = Path("<stdin>")


class Options(NamedTuple):
    mode: Literal["check", "diff", "fix"]
    plain: bool | None
    """Overrides the setting."""
    show_refused: bool | None
    """By default on for `check` and with `report`."""
    enable: Sequence[str]
    """Adds to the setting."""
    report: str | None
    """A file from `explain`, which names the graph breaks to repair."""
    output_format: str
    use_cache: bool
    workers: int | None


class Run:
    """Works on `paths`, or on standard input if that is None."""

    def __init__(self, paths: Sequence[Path] | None, options: Options) -> None:
        self._paths, self._options = paths, options
        self._progress = Progress(sys.stderr, only_on_terminal=True)
        self._written = 0
        # Standard output stays clean whenever it carries code.
        prints_code = options.mode == "diff" or (options.mode == "fix" and paths is None)
        shows = options.show_refused
        is_shown_by_default = options.mode == "check" or options.report is not None
        self._show_refused = is_shown_by_default if shows is None else shows
        self._report = Report(
            options.output_format,
            sys.stderr if prints_code else sys.stdout,
            applied=options.mode == "fix",
            show_refused=self._show_refused,
        )

    def finish(self) -> int:
        """Raises UsageError, and then has written nothing."""
        with self._progress:
            tree = self._standard_input() if self._paths is None else self._files(self._paths)
        is_measured = self._options.report is not None
        self._report.summarise(
            excluded=0 if is_measured else len(tree.excluded),
            if_empty="The report has no breaks to fix" if is_measured else "No Python files found",
        )
        if self._report.failed:
            return 2
        return 1 if self._options.mode == "check" and self._report.changed else 0

    def state_of_files(self) -> str:
        """For a run that was cut short."""
        if not self._written:
            return "no file was changed"
        return f"{counted(self._written, 'file')} wholly fixed, and the rest untouched"

    def _standard_input(self) -> Tree:
        from transpile.codemod.torchscript.across_files import scriptable_in

        settings = SettingsFinder().for_path(_STDIN)
        tree = Tree({_STDIN: settings})
        self._check_rules(tree)
        source = sys.stdin.buffer.read()
        scripted = scriptable_in(source, _STDIN) if settings.scriptable else frozenset()
        (job,) = self._plan(tree, {_STDIN: scripted})
        outcome = job.run_on(source)
        self._show(outcome)
        if self._options.mode == "fix":
            _emit(harmless(outcome.new) if sys.stdout.isatty() else outcome.new)
        return tree

    def _files(self, paths: Sequence[Path]) -> Tree:
        options = self._options
        self._progress.say("Finding files")
        tree = with_surroundings(discover(paths), paths)
        if options.report:
            from transpile.codemod.from_report.measured import sort_out

            measured, elsewhere = sort_out(Path(options.report), tree)
        self._progress.say(f"Following imports between {counted(len(tree.files), 'file')}")
        jobs = self._plan(tree, scripted_in(tree, paths, use_cache=options.use_cache))
        if options.report:
            # A path that names no file is still an error.
            jobs = [
                replace(job, measured=measured.get(job.path))
                for job in jobs
                if job.path in measured or not job.path.exists()
            ]
        use_cache = options.use_cache and not options.report
        batch = Batch(jobs, use_cache=use_cache, workers=options.workers)
        if not batch.is_cached:  # Or these names have passed before, and loading is slow.
            self._check_rules(tree)
        for directory, error in tree.unreadable:
            self._show(unreadable(directory, error))
        with closing(batch.outcomes()) as outcomes:
            self._take(outcomes, len(jobs))
        self._progress.clear()
        if options.report:
            self._report.add_notes(elsewhere)
        return tree

    def _check_rules(self, tree: Tree) -> None:
        from transpile.engine.registry import check_enable, load_rules

        try:
            check_enable(self._options.enable)
        except ValueError as error:
            raise UsageError(error) from error
        for settings in tree.files.values():
            settings.check_rules(load_rules())

    def _plan(self, tree: Tree, scripted: Mapping[Path, frozenset[str]]) -> list[Job]:
        options, ruff = self._options, RuffSettings()
        jobs = (Job.under(own, path, scripted[path], ruff) for path, own in tree.files.items())
        return [
            replace(
                job,
                plain=job.plain if options.plain is None else options.plain,
                # `check` shows no new code, so it need not load black to format that.
                line_length=None if options.mode == "check" else job.line_length,
                enable=(*job.enable, *options.enable),
                lists_skipped=self._show_refused,
            )
            for job in jobs
        ]

    def _take(self, outcomes: Iterable[Outcome], total: int) -> None:
        if total:
            self._progress.count(0, total)
        for done, outcome in enumerate(outcomes, 1):
            if self._options.mode == "fix" and outcome.changed:
                with held_signals():  # No temporary file is left, and the count is exact.
                    outcome = _saved(outcome)
                    self._written += outcome.changed
            self._show(outcome)
            self._progress.count(done, total)

    def _show(self, outcome: Outcome) -> None:
        if outcome.notes:
            self._progress.clear()
        self._report.add(outcome)
        if self._options.mode == "diff" and outcome.changed:
            from transpile.codemod.output.diff import unified_diff

            colour, exact = wants_colour(sys.stdout), not sys.stdout.isatty()
            _emit(unified_diff(outcome.path, outcome.old, outcome.new, colour=colour, exact=exact))


def _saved(outcome: Outcome) -> Outcome:
    try:
        source_io.replace(outcome.path, outcome.old, outcome.new)
    except (OSError, source_io.WriteRefused) as error:
        with suppress(OSError):  # A second run may just have made the same repairs.
            if outcome.path.is_file() and outcome.path.read_bytes() == outcome.new:
                return outcome
        cause = getattr(error, "strerror", None) or error
        return Outcome.of_error(outcome.path, f"cannot write: {cause}")
    return outcome


def _emit(data: bytes) -> None:
    rest = memoryview(data)
    while rest:  # Under PYTHONUNBUFFERED a write may take only a part, and raise nothing.
        rest = rest[sys.stdout.buffer.write(rest) :]
    sys.stdout.buffer.flush()
