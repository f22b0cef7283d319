import errno
import multiprocessing
import os
import re
import sys
from pathlib import Path

import pytest
from support.commands import cli as cli
from support.projects import STEP, python, write

from transpile.codemod import batch, workers

HERE = Path()
PROJECT = {f"m{n}.py": "\n" * n + STEP for n in range(5)} | {"m2.py": "import torch\ndef (\n"}


def test_workers_give_the_same_output_in_the_same_order(cli):
    write(HERE, PROJECT)
    alone = cli("fix", "--diff", "--no-cache", "--jobs", "1")
    done = python("-m", "transpile", "fix", "--diff", "--jobs", "3", cwd=HERE)
    assert (done.returncode, done.stdout, done.stderr) == alone


@pytest.mark.parametrize("room", [0, 1])
def test_a_system_without_room_for_the_workers_is_no_error(cli, monkeypatch, room):
    def start(process):
        if len(started) >= room:
            raise OSError(errno.EAGAIN, "no more processes")
        real(process)
        started.append(process)

    started, real = [], multiprocessing.process.BaseProcess.start
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", start)
    assert list(workers.map_in_workers(abs, range(-1, -9, -1), 3, None)) == list(range(1, 9))
    assert len(started) == room and not any(process.is_alive() for process in started)


@pytest.mark.parametrize(
    ("sizes", "asked", "expected"),
    [
        ([40_000] * 5, None, 0),
        ([40_000] * 30, None, 3),
        ([40_000] * 3000, None, 8),
        ([10**7], None, 1),
        ([10] * 5, 16, 5),
    ],
)
def test_workers_start_only_for_enough_work(monkeypatch, sizes, asked, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    assert batch.worker_count(sizes, asked) == expected


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_only_the_usable_cores_count(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    assert batch.worker_count([10**6] * 1000, None) == 1


def test_a_pipe_is_read_once(cli):
    reader, writer = os.pipe()
    os.write(writer, STEP.encode())
    os.close(writer)
    with open(reader):
        assert ":5:5 branch" in cli("check", "--jobs", "2", f"/dev/fd/{reader}")[1]


@pytest.mark.parametrize("columns", [12, 80])
def test_the_progress_bar_fits_the_terminal_and_leaves_no_trace(cli, monkeypatch, columns):
    write(HERE, PROJECT)
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.delenv("COLUMNS", raising=False)
    piped = cli("fix", "--diff")[2]
    assert "\r" not in piped
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(sys.stderr, "fileno", lambda: 2)
    monkeypatch.setattr(os, "get_terminal_size", lambda _: os.terminal_size((columns, 24)))
    shown = cli("fix", "--diff")[2]
    drawn = re.findall(r"\r([^\r\n]*)\x1b\[K", shown)
    assert max(map(len, drawn)) < columns
    assert columns < 80 or f"[{'#' * 12}{'-' * 18}] 2/5 files" in drawn
    assert re.sub(r"(\r[^\r\n]*\x1b\[K)*\r\x1b\[K", "", shown) == piped


def test_a_closed_error_output_needs_no_progress_bar(cli, monkeypatch):
    write(HERE, {"model.py": "x = 1\n"})
    monkeypatch.setattr(sys, "stderr", None)
    assert cli("check")[:2] == (0, "Nothing to fix in 1 file.\n")
