"""Whatever happens to a run, each file is wholly old or wholly new, and a message says what."""

import errno
import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import cli as cli
from support.projects import STEP, python, write

import transpile
from transpile.cli import main
from transpile.codemod.files import source_io
from transpile.codemod.job import Job

HERE = Path()
NAMES = ["a.py", "b.py", "c.py", "d.py"]
NEW = transpile.rewrite(STEP).code
forks = pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker has the fault")

# Runs `fix` with a fault at the moment that a function is called for one file.
DRIVER = """
import os, resource, signal, sys
from transpile.cli import main
from transpile.codemod.job import Job

def before(owner, name, file, fault):
    real = getattr(owner, name)
    def faulty(*arguments):
        if file in repr(arguments[:2]):
            fault()
        return real(*arguments)
    setattr(owner, name, faulty)

signal.signal(signal.SIGINT, signal.default_int_handler)
{}
sys.exit(main(["fix", "--jobs", "2"]))
"""


@pytest.fixture(autouse=True)
def project(cli):
    write(HERE, dict.fromkeys(NAMES, STEP))


def fixed():
    """The files that are wholly new. The others must be wholly old, with no litter beside them."""
    assert sorted(os.listdir()) == [".git", *NAMES]
    assert {Path(name).read_text() for name in NAMES} <= {STEP, NEW}
    return [name for name in NAMES if Path(name).read_text() == NEW]


def fix_with(fault):
    """The pipes close, and so this returns, only when the workers have gone too."""
    command = [sys.executable, "-c", DRIVER.format(fault)]
    return subprocess.run(
        command, capture_output=True, text=True, start_new_session=True, timeout=300
    )


def test_ctrl_c_in_the_middle_of_a_write():
    done = fix_with("before(os, 'replace', 'b.py', lambda: os.killpg(0, signal.SIGINT))")
    message = "transpile: interrupted; 2 files wholly fixed, and the rest untouched\n"
    assert (done.returncode, done.stderr, fixed()) == (130, message, ["a.py", "b.py"])


@forks
def test_ctrl_c_ends_a_worker_that_is_busy():
    fault = "lambda: (os.killpg(0, signal.SIGINT), signal.pause())"
    done = fix_with(f"before(Job, 'run_on', 'a.py', {fault})")
    message = "transpile: interrupted; no file was changed\n"
    assert (done.returncode, done.stderr, fixed()) == (130, message, [])


def test_kill_in_the_middle_of_a_write_leaves_no_litter_and_no_worker():
    done = fix_with("before(os, 'replace', 'b.py', lambda: signal.raise_signal(signal.SIGTERM))")
    assert (done.returncode, done.stderr, fixed()) == (-signal.SIGTERM, "", ["a.py", "b.py"])


@forks
def test_a_killed_worker_costs_only_its_file_and_only_this_time(cli):
    fault = "lambda: signal.raise_signal(signal.SIGKILL)"
    done = fix_with("\n".join(f"before(Job, 'run_on', {n!r}, {fault})" for n in NAMES[:2]))
    message = "error left unchanged: the process that read it died, perhaps for lack of memory\n"
    assert (done.returncode, done.stderr) == (2, f"a.py {message}b.py {message}")
    assert done.stdout.endswith("2 files failed.\n") and fixed() == ["c.py", "d.py"]
    assert cli("fix")[0] == 0 and fixed() == NAMES


@forks
def test_a_file_whose_worker_is_killed_only_once_is_fixed(tmp_path_factory):
    mark = str(tmp_path_factory.mktemp("once") / "killed")
    fault = f"lambda: os.path.exists({mark!r}) or (os.mkdir({mark!r}), signal.raise_signal(9))"
    done = fix_with(f"before(Job, 'run_on', 'a.py', {fault})")
    assert (done.returncode, done.stderr, fixed()) == (0, "", NAMES) and os.path.exists(mark)


def test_a_disk_that_takes_only_the_start_of_each_file(cli):
    done = fix_with("resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))")
    cause = os.strerror(errno.EFBIG)
    expected = "".join(f"{name} error cannot write: {cause}\n" for name in NAMES)
    assert (done.returncode, done.stderr, fixed()) == (2, expected, [])
    assert not list(Path(os.environ["TRANSPILE_CACHE_DIR"]).rglob("*.tmp"))
    assert cli("fix")[0] == 0 and fixed() == NAMES


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_under_the_output():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "transpile", "fix"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, fixed()) == (2, ["a.py"])
    assert re.fullmatch(".*stopped early.*No space.*; 1 file wholly fixed, and .*\n", done.stderr)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_under_the_error_output():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "transpile", "check", "--jobs", "1", ""]
        assert subprocess.run(command, stderr=full).returncode == 2


def test_unbuffered_output_that_takes_a_little_at_a_time(cli, monkeypatch):
    class Slow(io.BytesIO):
        def write(self, data):
            return super().write(data[:7])

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(Slow()))
    assert cli("fix", "-", stdin=STEP.encode())[0] == 0
    assert sys.stdout.buffer.getvalue() == NEW.encode()


@pytest.mark.parametrize(
    ("stream", "path", "complaint"),
    [
        ("stdin", "-", "transpile: standard input is closed\n"),
        ("stdout", "a.py", "transpile: standard output is closed\n"),
        ("stderr", "absent.py", ""),
    ],
)
def test_a_closed_stream(capsysbinary, monkeypatch, stream, path, complaint):
    monkeypatch.setattr(sys, stream, None)
    assert main(["fix", path]) == 2
    assert (capsysbinary.readouterr().err.decode(), fixed()) == (complaint, [])


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_read_only_file(cli, is_warm):
    if is_warm:
        cli("fix", "--diff")
    Path("b.py").chmod(0o444)
    status, out, err = cli("fix")
    assert (status, err) == (2, "b.py error cannot write: the file is read-only\n")
    assert "b.py" not in out and fixed() == ["a.py", "c.py", "d.py"]


@pytest.mark.parametrize("edit", [STEP + "edited = True\n", None])
def test_a_file_that_is_edited_or_deleted_during_the_run(cli, monkeypatch, edit):
    def run_on(job, old):
        if job.path.name == "b.py":
            job.path.write_text(edit) if edit else job.path.unlink()
        return real(job, old)

    real = Job.run_on
    monkeypatch.setattr(Job, "run_on", run_on)
    status, _, err = cli("fix")
    cause = "the file changed during this run" if edit else os.strerror(errno.ENOENT)
    assert (status, err) == (2, f"b.py error cannot write: {cause}\n")
    assert Path("b.py").read_text() == edit if edit else not Path("b.py").exists()
    assert Path("c.py").read_text() == NEW


def test_a_remembered_repair_does_not_overwrite_an_edit_made_during_the_run(cli, monkeypatch):
    def replace(path, old, new):
        if path.name == "a.py":
            Path("b.py").write_text(STEP + "edited = True\n")
        real(path, old, new)

    cli("fix", "--diff")
    real = source_io.replace
    monkeypatch.setattr(source_io, "replace", replace)
    assert cli("fix")[0] == 0
    assert Path("b.py").read_text() == NEW + "edited = True\n"


@pytest.mark.parametrize("flags", [[], ["--plain"]])
def test_two_runs_at_once(cli, monkeypatch, flags):
    """The second does all its work between the first one's reading of a file and its writing."""

    def replace(*arguments):
        monkeypatch.setattr(source_io, "replace", real)
        assert python("-m", "transpile", "fix", *flags, cwd=HERE).returncode == 0
        real(*arguments)

    real = source_io.replace
    monkeypatch.setattr(source_io, "replace", replace)
    status, _, err = cli("fix")
    clash = "a.py error cannot write: the file changed during this run\n"
    assert (status, err) == ((2, clash) if flags else (0, ""))
    theirs = transpile.rewrite(STEP, plain=bool(flags)).code
    assert {Path(name).read_text() for name in NAMES} == {theirs}


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_code_that_is_read_never_runs_even_where_it_has_a_librarys_name(tmp_path, start):
    names = ["argparse", "black", "json", "libcst", "pickle", "signal", "socket", "torch", "typing"]
    trace = f"open({str(tmp_path / 'ran')!r}, 'a').write(__name__)\n"
    write(HERE, {f"{name}.py": trace for name in names} | {"e.py": trace + STEP})
    if start == "spawn":  # As on macOS and Windows.
        thread = "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()"
        write(HERE, {".git/sitecustomize.py": thread})
    arguments = "-m", "transpile", "fix", "--jobs", "2"
    done = python(*arguments, cwd=HERE, PYTHONPATH=str(tmp_path / ".git"))
    assert (done.returncode, done.stderr) == (0, "")
    assert "in 5 of 14 files" in done.stdout and not Path("ran").exists()
