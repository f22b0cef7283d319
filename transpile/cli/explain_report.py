"""`transpile explain`: runs a script, and explains the models that it compiles."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from transpile.cli.script_recorder import Subject
from transpile.cli.script_run import ScriptRun
from transpile.errors import UsageError
from transpile.live._dynamo import measuring
from transpile.live.explain import wording
from transpile.live.explain.baseline import compilation_regressions, regressions
from transpile.live.explain.call_sequence import CallSequence
from transpile.live.explain.compiler import Options
from transpile.live.explain.measurement import explain_calls, name_of
from transpile.live.explain.places import Project
from transpile.live.explain.report import Report
from transpile.live.explain.results import Explanation
from transpile.live.explain.table import table
from transpile.progress import Progress
from transpile.saved_report import SavedReport
from transpile.terminal import Style, print_encodable, print_line, wants_colour, width_of

_FLAGS = ("--baseline", "--html", "--json", "--latency")
_REMOVED = ("captured", "repaired")


class ExplainRun(ScriptRun):
    _IF_NO_MODEL = (
        "so there is nothing to explain;"
        " hand a model to torch.compile and call it, or use transpile.explain(model, *args)"
    )
    _COUNTS_COMPILATIONS = True

    def __init__(
        self,
        options: argparse.Namespace,
        json: Path | None,
        html: Path | None,
        baseline: SavedReport | None,
    ) -> None:
        super().__init__(options)
        try:
            measuring.backend_for(options.backend or "eager", None, None, None)
        except ValueError as error:
            raise UsageError(error) from None
        self._json, self._html, self._baseline = json, html, baseline
        self._project = Project(None if options.is_module else self._target)

    def _report(self, subjects: list[Subject]) -> int:
        models = []
        with Progress(self._err) as progress:
            for number, subject in enumerate(subjects, 1):
                name = name_of(subject.model)
                step = progress.of(
                    f"{name} ({number} of {len(subjects)})" if subjects[1:] else name
                )
                try:
                    options = self._options_for(subject)
                    sequence = CallSequence(subject.sequence, is_recorded=True)
                    models.append(
                        explain_calls(
                            subject.model, subject.calls, sequence, options, self._project, step
                        )
                    )
                except Exception as error:
                    progress.clear()
                    self._show_traceback(error)
                    return self._fail(f"could not explain {name}: {type(error).__name__}: {error}")
                subject.calls.clear()
                subject.sequence.clear()
        status = self._deliver(models)
        is_repaired = any(one.status in _REMOVED for model in models for one in model.breaks)
        if is_repaired and self._recorder.uses_torch_compile:
            program = shlex.join(["-m"] * self._options.is_module + [self._target])
            self._note(f"for these repairs with no edit: transpile run --patch-torch {program}")
        misplaced = [f for word in self._arguments if (f := word.partition("=")[0]) in _FLAGS]
        for flag in misplaced:
            self._note(f"{flag} went to the script; explain's own options go before the script")
        return status

    def _options_for(self, subject: Subject) -> Options:
        asked, compiler = self._options, dict(subject.options)
        if asked.backend and asked.backend != Options(True, (), compiler).backend:
            compiler.update(mode=None, options=None)  # They are for the script's own backend.
        compiler["backend"] = asked.backend or compiler.get("backend")
        return Options(asked.latency, (*subject.enable, *asked.enable), compiler)

    def _deliver(self, models: Sequence[Explanation]) -> int:
        report, status = Report(models, self._project.root), 0
        for path, save in ((self._json, report.to_json), (self._html, report.to_html)):
            try:
                if path:
                    save(path)
            except OSError as error:
                status = self._fail(f"cannot write {path}: {error.strerror}")
        print_encodable(self._out, table(models, width_of(self._out), wants_colour(self._out)))
        checks = [check for model in models for check in model.checks.values()]
        is_wrong = any(c.status == "differed" and not c.also_without_repairs for c in checks)
        is_worse = self._baseline is not None and self._is_beyond(self._baseline, models)
        return status or int(is_wrong or is_worse)

    def _is_beyond(self, baseline: SavedReport, models: Sequence[Explanation]) -> bool:
        """Prints what is."""
        worse = regressions((one for model in models for one in model.breaks), baseline.breaks)
        grown = list(compilation_regressions(models, baseline.compilations))
        print_line(self._out)
        for one, how in worse:
            place = str(one.place), Style.BOLD
            print_line(self._out, place, (f"{how}:", Style.RED), (one.place.source, None))
        for name, how in grown:
            print_line(self._out, (f"{name}:", Style.BOLD), (how, Style.RED))
        verdict = f"{wording.count(len(worse), 'break')} beyond" if worse else "No break beyond"
        but = f", {'and' if worse else 'but'} recompilation has grown" if grown else ""
        print_line(self._out, (f"{verdict} the baseline{but}.", Style.BOLD))
        if not baseline.compilations and any(wording.recompiled(m.compilations) for m in models):
            self._note("the baseline has no counts of compilations; save it again to check them")
        return bool(worse or grown)
