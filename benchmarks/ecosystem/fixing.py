"""Runs `transpile fix` as a user would, and then once more."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from benchmarks.ecosystem.libraries import Copies
from benchmarks.ecosystem.verdicts import Verdict

COMMAND = (sys.executable, "-m", "transpile", "fix")


def findings_file(copies: Copies) -> Path:
    """Holds what the first run printed."""
    return copies.after.with_name("findings.txt")


def first_run(copies: Copies) -> Verdict:
    output, faults = _fix(copies)
    findings_file(copies).write_text(output)
    if not copies.rewritten():
        faults.append("nothing was rewritten, so the other checks would show nothing")
    return Verdict(output.strip().rpartition("\n")[2], faults)


def second_run(copies: Copies) -> Verdict:
    texts = {file: (copies.after / file).read_bytes() for file in copies.files()}
    _, faults = _fix(copies)
    for file, text in texts.items():
        if (copies.after / file).read_bytes() != text:
            faults.append(f"{file} changed again")
            (copies.after / file).write_bytes(text)
    return Verdict(f"{len(texts)} files", faults)


def _fix(copies: Copies) -> tuple[str, list[str]]:
    command = [*COMMAND, *copies.library.folders]
    done = subprocess.run(command, cwd=copies.after, capture_output=True, text=True)
    lines = [*done.stdout.splitlines(), *done.stderr.splitlines()]
    errors = [line for line in lines if " error" in line] or lines[-1:]
    return done.stdout, [f"status {done.returncode}", *errors] if done.returncode else []
