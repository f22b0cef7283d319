"""Cold compile time, latency and memory of one case."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import cases, jobs, timing
from benchmarks.cases import Case
from benchmarks.workers import Failed, Worker

Record = dict[str, Any]
"""What was measured of one variant, or its `error`."""
_machine = jobs.ReadWriteLock()


class Bench(NamedTuple):
    folder: Path
    device: str
    mode: str
    rounds: int
    jobs: int

    @property
    def warm_cache(self) -> Path:
        return self.folder / "cache"

    def cold(self, case: Case, variant: str) -> Record:
        """Compiles with Inductor's and transpile's caches empty, and adds them to the warm ones."""
        with (
            tempfile.TemporaryDirectory(dir=self.folder) as cache,
            contextlib.closing(Worker()) as worker,
        ):
            try:
                record = self._start(worker, case, variant, cases.BATCHES["small"], cache)
            except Failed as error:
                return {"error": str(error)}
            with _machine.exclusive():
                shutil.copytree(cache, self.warm_cache, copy_function=_add, dirs_exist_ok=True)
        return record

    def latency(self, case: Case, size: str, variants: Iterable[str]) -> dict[str, Record]:
        """Eager mode is always among the variants, as the reference."""
        records: dict[str, Record] = {variant: {} for variant in (cases.EAGER, *variants)}
        with contextlib.ExitStack() as stack:
            with _machine.shared():
                workers = {v: stack.enter_context(contextlib.closing(Worker())) for v in records}
                self._prepare(case, cases.BATCHES[size], workers, records)
            with _machine.exclusive():
                self._time(workers, records)
            with _machine.shared(), stack.pop_all():
                if size == "small" and not case.training:
                    _check_unusual_inputs(workers, records)
        return records

    def _time(self, workers: dict[str, Worker], records: dict[str, Record]) -> None:
        apart = [variant for variant in workers if variant != cases.REWRITTEN]
        for variant in timing.interleaved(apart, self.rounds):
            if "error" not in records[variant]:
                with _noting_failure(records[variant]):
                    records[variant]["times"].append(workers[variant].ask("time"))
        for variant in apart:  # only now, in case the profiler leaves a cost behind
            if "error" not in records[variant]:
                with _noting_failure(records[variant]):
                    records[variant]["bytes"] = workers[variant].ask("memory")
        if (record := records.get(cases.REWRITTEN)) and "error" not in record:
            with _noting_failure(record):
                record |= workers[cases.REWRITTEN].ask("overhead", self.rounds)

    def sites(self, measurement: str) -> dict[str, list[float]]:
        """Runs a function of `benchmarks.sites`."""
        with contextlib.closing(Worker()) as worker:
            return worker.ask("sites", measurement, self.rounds)

    def _start(self, worker: Worker, case: Case, variant: str, batch: int, cache: str) -> Record:
        worker.ask("create", case, variant, batch, self.device, self.mode, cache)
        return worker.ask("start")

    def _prepare(
        self, case: Case, batch: int, workers: dict[str, Worker], records: dict[str, Record]
    ) -> None:
        cache = str(self.warm_cache)
        records[cases.EAGER] |= self._start(workers[cases.EAGER], case, cases.EAGER, batch, cache)
        expected = workers[cases.EAGER].ask("outcome")

        def prepare(variant: str) -> None:
            worker = workers[variant]
            with _noting_failure(records[variant]):
                if variant != cases.EAGER:
                    records[variant] |= self._start(worker, case, variant, batch, cache)
                if case.draws and variant != cases.EAGER:
                    worker.ask("check_finite")
                    self._check_twin(case, variant, batch, expected)
                else:
                    worker.ask("check", expected)
                if self.device == "cpu":  # on CUDA, backward has a thread of its own
                    worker.pin()
                records[variant]["times"] = []

        jobs.run(prepare, workers, self.jobs)

    def _check_twin(self, case: Case, variant: str, batch: int, expected: bytes) -> None:
        """Inductor has its own random numbers. So it compiles once more, to draw eager mode's."""
        with contextlib.closing(Worker()) as twin:
            twin.ask("create", case, variant, batch, self.device, self.mode, str(self.warm_cache))
            twin.ask("draw_as_eager_mode")
            twin.ask("start")
            twin.ask("check", expected)


def _add(source: str, target: str) -> None:
    """Replaces a stale entry. Writing over a kernel would crash a process that has loaded it."""
    Path(target).unlink(missing_ok=True)
    shutil.copy2(source, target)


def _check_unusual_inputs(workers: dict[str, Worker], records: dict[str, Record]) -> None:
    """A repair must also keep the arm that was not timed, and the checks.

    The graphs came from the disk cache, so this also shows that their effects are the right ones.
    """
    if not workers[cases.EAGER].ask("disturb"):
        return
    expected = _outcome(workers[cases.EAGER])
    for variant in (cases.OURS, cases.HAND):
        if variant in workers and "error" not in records[variant]:
            with _noting_failure(records[variant]):
                workers[variant].ask("disturb")
                if isinstance(expected, bytes):
                    workers[variant].ask("check", expected)
                    continue
                raised = _outcome(workers[variant])
                if isinstance(raised, bytes):
                    raise Failed(f"it accepts inputs on which eager mode raises {expected}")
                if (
                    variant == cases.OURS
                    and raised != expected
                    and not _is_as_compiled(raised, workers)
                ):
                    raise Failed(f"it raises {raised} where eager mode raises {expected}")
                records[variant]["raises"] = raised


def _is_as_compiled(raised: str, workers: dict[str, Worker]) -> bool:
    """A library may raise another exception when it sees that it is being compiled.

    If it does so while Dynamo traces, Dynamo quotes that exception in one of its own.
    """
    if cases.TORCH not in workers:
        return False
    workers[cases.TORCH].ask("disturb")
    try:
        workers[cases.TORCH].ask("outcome")
    except Failed as error:
        kind, _, message = raised.partition(": ")
        return raised == str(error) or f"{kind}({message!r})" in error.args[0]
    return False


def _outcome(worker: Worker) -> bytes | str:
    try:
        return worker.ask("outcome")
    except Failed as error:
        return str(error)


@contextlib.contextmanager
def _noting_failure(record: Record) -> Iterator[None]:
    try:
        yield
    except Failed as error:
        record["error"] = str(error)
        record.pop("times", None)
