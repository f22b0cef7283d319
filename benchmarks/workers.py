"""Holds a `Subject` in another process, and calls its methods."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


class Failed(Exception):
    """The variant raised, or its process died. The first line says so, and more may follow."""

    def __str__(self) -> str:
        return self.args[0].partition("\n")[0]


def configure(folder: Path, device: str) -> None:
    """Sets the environment that workers inherit."""
    os.environ.update(
        OMP_NUM_THREADS="1",
        TORCHINDUCTOR_COMPILE_THREADS="1",
        TORCHINDUCTOR_CACHE_DIR=str(folder / "startup"),
        KINETO_LOG_LEVEL="6",  # the profiler would announce each measurement of memory
        # glibc adapts these to a process's history, which would differ between variants.
        MALLOC_MMAP_THRESHOLD_=str(2**25),
        MALLOC_TRIM_THRESHOLD_=str(2**30),
        PYTORCH_NVML_BASED_CUDA_CHECK="1",
    )
    # To compile would initialise CUDA, and then no fork could use it.
    preload = "benchmarks.imports" if device == "cuda" else "benchmarks.startup"
    multiprocessing.set_forkserver_preload([preload])


class Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("forkserver")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, method: str, *args: object) -> Any:
        """`create` makes the subject. `sites` needs none, and runs a function of that module."""
        try:
            self._connection.send((method, args))
            answer = self._connection.recv()
        except (EOFError, OSError):
            self._process.join()
            raise Failed(f"its process ended with status {self._process.exitcode}") from None
        if isinstance(answer, Failed):
            raise answer
        return answer

    def pin(self) -> None:
        """Puts it on the same core as the other variants."""
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(self._process.pid, {max(os.sched_getaffinity(0))})

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()


def _serve(connection: Connection) -> None:
    from benchmarks import sites
    from benchmarks.subject import Subject

    subject = None
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            method, args = connection.recv()
            try:
                if method == "create":
                    subject, answer = Subject(*args), None
                elif method == "sites":
                    answer = getattr(sites, args[0])(*args[1:])
                else:
                    answer = getattr(subject, method)(*args)
            except Exception as error:
                answer = Failed(f"{type(error).__name__}: {str(error).strip()}")
            connection.send(answer)
