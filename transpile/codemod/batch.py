"""Scheduling: takes each job's outcome from the cache, from this process or from a worker."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from transpile.codemod import result_cache
from transpile.codemod.job import Job, Outcome
from transpile.gc_tuning import rare_collections

# About what one core rewrites in the time that a worker takes to start.
_BYTES_PER_WORKER = 400_000
# Has a site and a line too long, so that rewriting it loads all that a real file may need.
_SAMPLE = b"import torch\ndef f(x):\n    return x + 1 if x.sum() > 0 else x - 1\n"


class Batch:
    """Writes no source file."""

    def __init__(self, jobs: Sequence[Job], *, use_cache: bool, workers: int | None) -> None:
        self._jobs, self._use_cache, self._workers = jobs, use_cache, workers
        self._new = {job.path for job in jobs if not (use_cache and result_cache.load(job))}

    @property
    def is_cached(self) -> bool:
        return bool(self._jobs) and not self._new

    def outcomes(self) -> Generator[Outcome, None, None]:
        """In the order of the jobs."""
        # A worker may not be able to open a pipe that this process was given.
        files = {j.path: j for j in self._jobs if j.path in self._new and os.path.isfile(j.path)}
        with closing(self._computed(list(files.values()))) as computed:
            for job in self._jobs:
                if job.path in files:
                    outcome = next(computed)
                    if self._use_cache:
                        result_cache.store(job, outcome)
                    yield outcome
                else:  # Loaded again, since holding every result would take much memory.
                    yield (job.path not in self._new and result_cache.load(job)) or _work(job)

    def _computed(self, jobs: Sequence[Job]) -> Generator[Outcome, None, None]:
        count = worker_count(list(map(_size, jobs)), self._workers)
        if count < 2:
            yield from map(_work, jobs)
            return
        from transpile.codemod.workers import can_fork, map_in_workers

        if can_fork():  # The workers then share one load of the rewriter.
            _warm_up(jobs[0])
        yield from map_in_workers(_work, jobs, count, _lost)


def worker_count(sizes: Sequence[int], asked: int | None) -> int:
    """For files of these sizes. Below 2, the work is best done in this process."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(asked or min(sum(sizes) // _BYTES_PER_WORKER, cores), len(sizes))


def _work(job: Job) -> Outcome:
    with rare_collections():
        return job.run()


def _warm_up(like: Job) -> None:
    width = like.line_length and 40
    Job(Path("sample.py"), plain=False, line_length=width, ignore=(), keep=()).run_on(_SAMPLE)
    gc.collect(0)  # Or each worker would scan, and so copy, all that was loaded.


def _lost(job: Job) -> Outcome:
    cause = "left unchanged: the process that read it died, perhaps for lack of memory"
    return Outcome.of_error(job.path, cause)


def _size(job: Job) -> int:
    try:
        return job.path.stat().st_size
    except OSError:  # The file is reported when its job reads it.
        return 0
