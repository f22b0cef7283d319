"""Checks programs in a forked process, so that a crash or a hang costs one program."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection

from fuzz.check import Verdict

_LIFETIME = 100  # programs; Dynamo keeps memory for each


class Worker:
    def __init__(self, check: Callable[[str], Verdict], seconds: float = 300) -> None:
        self._check, self._seconds = check, seconds
        self._process: multiprocessing.Process | None = None

    def check(self, source: str) -> Verdict:
        if self._process is None:
            self._start()
        try:
            self._pipe.send(source)
            if not self._pipe.poll(self._seconds):
                self.close()
                return Verdict(failure="hang", detail=f"no answer in {self._seconds} s")
            verdict = self._pipe.recv()
        except (EOFError, ConnectionError):
            return Verdict(failure="death", detail=f"the process exited with {self.close()}")
        self._checked += 1
        # A failure may have left torch in a state that would fail the next program too.
        if verdict.failure or self._checked == _LIFETIME:
            self.close()
        return verdict

    def close(self) -> int | None:
        """Ends the process, if there is one, and returns its exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        process.join()
        self._pipe.close()
        return process.exitcode

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process, self._checked = context.Process(target=self._serve, args=(theirs,)), 0
        self._process.start()
        theirs.close()

    def _serve(self, pipe: Connection) -> None:
        self._pipe.close()  # Otherwise this process would outlive a parent that is killed.
        while True:
            pipe.send(self._check(pipe.recv()))
