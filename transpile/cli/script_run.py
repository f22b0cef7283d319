"""Runs a user's script, and hands over the models that it compiles, with their first calls."""

from __future__ import annotations

import abc
import argparse
import contextlib
import os
import sys
import threading
import traceback

from transpile.cli.errors import ERROR
from transpile.cli.options import program_of
from transpile.cli.script_recorder import MOST_MODELS, Recorder, Subject
from transpile.errors import UsageError
from transpile.hook import program
from transpile.live.explain import wording
from transpile.live.explain.measurement import name_of
from transpile.live.files import TRANSPILE
from transpile.terminal import print_line

_MOST_STOPS = 20


class _Enough(SystemExit):
    """Ends the script, or one of its threads, quietly."""


class ScriptRun(abc.ABC):
    _IF_NO_MODEL: str
    """Ends the sentence that says that the script has no model."""
    _COUNTS_COMPILATIONS = False

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._target, *self._arguments = program_of(options)
        self._recorder = Recorder(
            options.calls, options.stop_after, self._stop, self._COUNTS_COMPILATIONS
        )
        self._out, self._err = sys.stdout, sys.stderr
        self._stops, self._process = 0, os.getpid()

    @abc.abstractmethod
    def _report(self, subjects: list[Subject]) -> int:
        """Returns the exit status."""

    def run(self) -> int:
        target, is_module, process = self._target, self._options.is_module, self._process
        threads = set(threading.enumerate())
        program.set_path(target, is_module)
        self._recorder.start(self._exit)
        try:
            try:
                program.start(target, self._arguments, is_module, None)
            except SystemExit as end:
                if os.getpid() != process:  # A forked child ends as it wished to.
                    raise
                if end.code not in (None, 0) and not self._stops:
                    return self._fail(f"{target} exited with {end.code!r}")
            for thread in set(threading.enumerate()) - threads:
                # An executor's threads wait for the interpreter to exit.
                if not (thread.daemon or thread.name.startswith("ThreadPoolExecutor")):
                    thread.join()
        except KeyboardInterrupt:
            self._note("interrupted the script; press Ctrl-C again to stop the report, too")
        except UsageError:
            raise
        except Exception as error:
            if not self._stops:  # Else it is the script's answer to being stopped.
                self._show_traceback(error)
                return self._fail(f"{target} failed, so there is no report")
        finally:
            self._recorder.finish()
        return self._finish() if os.getpid() == process else 0

    def _stop(self) -> None:
        self._stops += 1
        if self._stops == 1:
            calls = wording.count(self._options.stop_after, "call")
            self._note(f"stopping the script after {calls} with nothing new (--stop-after)")
        if self._stops != _MOST_STOPS:
            raise _Enough(0)
        self._exit(0)  # The script catches everything, and would never end.

    def _exit(self, status: int) -> None:
        """Ends the process at once, but not without a report."""
        self._recorder.finish()
        if os.getpid() == self._process:
            failure = f"{self._target} exited with {status}"
            status = self._fail(failure) if status else self._finish()
        os._exit(status)

    def _finish(self) -> int:
        if subjects := self._subjects():
            return self._report(subjects)
        compiled = self._recorder.compiled
        what = "calls nothing that it compiles" if compiled else "compiles and calls no model"
        return self._fail(f"{self._target} {what} in its own process, {self._IF_NO_MODEL}")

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

    def _show_traceback(self, error: Exception) -> None:
        """As Python would, without our frames."""
        shown = traceback.TracebackException.from_exception(error)
        ours = TRANSPILE, "<frozen importlib"
        frames = [f for f in shown.stack if not f.filename.startswith(ours)]
        shown.stack[:] = frames if frames or isinstance(error, SyntaxError) else shown.stack
        self._err.write("".join(shown.format()))

    def _note(self, text: str) -> None:
        with contextlib.suppress(ValueError):  # The script may have closed it.
            self._out.flush()
        print_line(self._err, (f"transpile: {text}", None))

    def _fail(self, text: str) -> int:
        self._note(text)
        return ERROR
