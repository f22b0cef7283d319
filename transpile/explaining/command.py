"""`transpile explain`: runs a script, and explains the models that it compiles."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Sequence

from transpile.codemod.terminal import Style, print_line, wants_colour
from transpile.explaining import wording
from transpile.explaining.arguments import Request, UsageError
from transpile.explaining.baseline import regressions
from transpile.explaining.measurement import Options, explain_calls, name_of
from transpile.explaining.places import Project
from transpile.explaining.progress import Progress
from transpile.explaining.recording import MOST_MODELS, Recorder, Subject
from transpile.explaining.report import Report
from transpile.explaining.results import Explanation
from transpile.explaining.table import table
from transpile.hook import program
from transpile.runtime._private import measuring

_ERROR = 2
_MOST_STOPS = 20


class _Enough(SystemExit):
    """Ends the script, or one of its threads, quietly."""


def run(request: Request) -> int:
    """Returns the exit status. Raises LaunchError or UsageError before the script starts."""
    try:
        measuring.backend_for(request.backend or "eager", None, None, None)
    except ValueError as error:
        raise UsageError(error) from None
    return _Run(request).run()


class _Run:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._project = Project(None if request.is_module else request.target)
        self._recorder = Recorder(request.calls, request.stop_after, self._stop)
        self._out, self._err = sys.stdout, sys.stderr
        self._stops, self._process = 0, os.getpid()

    def run(self) -> int:
        request, process = self._request, self._process
        threads = set(threading.enumerate())
        program.set_path(request.target, request.is_module)
        self._recorder.start(self._exit)
        try:
            try:
                program.start(request.target, request.arguments, request.is_module, None)
            except SystemExit as end:
                if os.getpid() != process:  # A forked child ends as it wished to.
                    raise
                if end.code not in (None, 0) and not self._stops:
                    return self._fail(f"{request.target} exited with {end.code!r}")
            for thread in set(threading.enumerate()) - threads:
                # An executor's threads wait for the interpreter to exit.
                if not (thread.daemon or thread.name.startswith("ThreadPoolExecutor")):
                    thread.join()
        except KeyboardInterrupt:
            self._note("interrupted the script; press Ctrl-C again to stop explaining, too")
        except program.LaunchError:
            raise
        except Exception as error:
            if not self._stops:  # Else it is the script's answer to being stopped.
                self._show_traceback(error)
                return self._fail(f"{request.target} failed, so there is no report")
        finally:
            self._recorder.finish()
        return self._explain() if os.getpid() == process else 0

    def _stop(self) -> None:
        self._stops += 1
        if self._stops == 1:
            calls = wording.count(self._request.stop_after, "call")
            self._note(f"stopping the script after {calls} with nothing new (--stop-after)")
        if self._stops != _MOST_STOPS:
            raise _Enough(0)
        self._exit(0)  # The script catches everything, and would never end.

    def _exit(self, status: int) -> None:
        """Ends the process at once, but not without a report."""
        self._recorder.finish()
        if os.getpid() == self._process:
            target = self._request.target
            status = self._fail(f"{target} exited with {status}") if status else self._explain()
        os._exit(status)

    def _explain(self) -> int:
        request, models = self._request, []
        subjects = self._subjects()
        if not subjects:
            compiled = self._recorder.compiled
            what = "calls nothing that it compiles" if compiled else "compiles and calls no model"
            return self._fail(
                f"{request.target} {what} in its own process, so there is nothing to explain;"
                " hand a model to torch.compile and call it, or use transpile.explain(model, *args)"
            )
        with Progress(self._err) as progress:
            for number, subject in enumerate(subjects, 1):
                name = name_of(subject.model)
                step = progress.of(
                    f"{name} ({number} of {len(subjects)})" if subjects[1:] else name
                )
                try:
                    options = self._options(subject)
                    models.append(
                        explain_calls(subject.model, subject.calls, options, self._project, step)
                    )
                except Exception as error:
                    progress.clear()
                    self._show_traceback(error)
                    return self._fail(f"could not explain {name}: {type(error).__name__}: {error}")
                subject.calls.clear()
        status = self._deliver(models, request)
        for flag in request.misplaced:
            self._note(f"{flag} went to the script; explain's own options go before the script")
        return status

    def _subjects(self) -> list[Subject]:
        recorder = self._recorder
        subjects = [one for one in (recorder.compiled or recorder.outermost).values() if one.calls]
        if subjects and not recorder.compiled:
            self._note("the script compiles nothing, so these are the modules that it calls")
        if subjects and (idle := [one for one in recorder.compiled.values() if not one.calls]):
            names = ", ".join(dict.fromkeys(name_of(one.model) for one in idle))
            self._note(f"compiled, but not called on its own: {names}")
        if recorder.has_left_out:
            self._note(f"only the first {MOST_MODELS} models are explained")
        return subjects

    def _options(self, subject: Subject) -> Options:
        request, compiler = self._request, dict(subject.options)
        if request.backend and request.backend != Options(True, (), compiler).backend:
            compiler.update(mode=None, options=None)  # They are for the script's own backend.
        compiler["backend"] = request.backend or compiler.get("backend")
        return Options(request.latency, (*subject.enable, *request.enable), compiler)

    def _deliver(self, models: Sequence[Explanation], request: Request) -> int:
        report, status = Report(models, self._project.root), 0
        for path, save in ((request.json, report.to_json), (request.html, report.to_html)):
            try:
                if path:
                    save(path)
            except OSError as error:
                status = self._fail(f"cannot write {path}: {error.strerror}")
        text = table(models, wording.width_of(self._out), wants_colour(self._out))
        encoding = self._out.encoding or "utf-8"
        print(
            text.encode(encoding, "backslashreplace").decode(encoding), file=self._out, flush=True
        )
        checks = [check for model in models for check in model.checks.values()]
        is_wrong = any(c.status == "differed" and not c.also_without_repairs for c in checks)
        if request.baseline is None:
            return status or int(is_wrong)
        worse = regressions((one for model in models for one in model.breaks), request.baseline)
        print_line(self._out)
        for one, how in worse:
            place = str(one.place), Style.BOLD
            print_line(self._out, place, (f"{how}:", Style.RED), (one.place.source, None))
        verdict = f"{wording.count(len(worse), 'break')} beyond" if worse else "No break beyond"
        print_line(self._out, (f"{verdict} the baseline.", Style.BOLD))
        return status or int(is_wrong or bool(worse))

    def _show_traceback(self, error: Exception) -> None:
        """As Python would, without our frames."""
        shown = traceback.TracebackException.from_exception(error)
        ours = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
        frames = [f for f in shown.stack if not f.filename.startswith((ours, "<frozen importlib"))]
        shown.stack[:] = frames if frames or isinstance(error, SyntaxError) else shown.stack
        self._err.write("".join(shown.format()))

    def _note(self, text: str) -> None:
        with contextlib.suppress(ValueError):  # The script may have closed it.
            self._out.flush()
        print_line(self._err, (f"transpile: {text}", None))

    def _fail(self, text: str) -> int:
        self._note(text)
        return _ERROR
