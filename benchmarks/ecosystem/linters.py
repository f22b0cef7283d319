"""Rewritten files must have no more errors of any kind than they had."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import transpile
from benchmarks.ecosystem.libraries import Copies
from benchmarks.ecosystem.verdicts import Verdict

Error = tuple[str, int, str, str]
"""The file, the line, the code and the message."""
Linter = Callable[[Copies, Path, list[str]], list[Error]]
# Like black, `fix` wraps neither a comment nor a line that silences mypy.
_UNWRAPPED = re.compile(r"^#|# type: ignore")
# Matters of taste: a long comment, the order of imports, and `lambda: []`.
_REMARKS = {"long-comment", "I001", "PIE807"}


def ruff_is_content(copies: Copies) -> Verdict:
    """With its default rules, and all of E, F and W."""
    verdict = _compare(copies, _ruff)
    found = [fault.split()[1] for fault in verdict.faults]
    remarks = Counter(code for code in found if code in _REMARKS)
    counts = "".join(f"; {code} {count} more" for code, count in sorted(remarks.items()))
    faults = [fault for fault in verdict.faults if fault.split()[1] not in remarks]
    return Verdict(verdict.summary + counts, faults)


def mypy_is_content(copies: Copies) -> Verdict:
    return _compare(copies, _mypy)


def _compare(copies: Copies, linter: Linter) -> Verdict:
    """Errors are counted by file and code, since their lines and their wording may change."""
    if not (files := copies.rewritten()):
        return Verdict("none to try")
    old, new = (linter(copies, side, files) for side in (copies.before, copies.after))
    gained = Counter((e[0], e[2]) for e in new) - Counter((e[0], e[2]) for e in old)
    known = {(file, code, message) for file, _, code, message in old}
    faults = []
    for (file, code), count in gained.items():
        found = [error for error in new if (error[0], error[2]) == (file, code)]
        found.sort(key=lambda error: (file, code, error[3]) in known)
        faults += [f"{file}:{line} {code} {message}" for _, line, _, message in found[:count]]
    return Verdict(f"{len(old)} reports before, and {len(new)} after", faults)


def _ruff(copies: Copies, side: Path, files: list[str]) -> list[Error]:
    options = ["--isolated", "--no-cache", "--output-format=json", "--extend-select=E,F,W"]
    options.append(f"--line-length={copies.library.line_length}")
    found = json.loads(_output(["ruff", "check", *options, *files], side, {}))
    errors = []
    for each in found:
        file, row, code = Path(each["filename"]), each["location"]["row"], each["code"]
        line = b"".join(file.read_bytes().splitlines()[row - 1 : row]).decode().strip()
        if code == "E501" and _UNWRAPPED.search(line):
            code = "long-comment"
        errors.append((os.path.relpath(file, side), row, code, f"{each['message']}: {line}"))
    return errors


def _mypy(copies: Copies, side: Path, files: list[str]) -> list[Error]:
    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    # One cache serves both copies. All but torch's own copies also share what it holds on torch.
    cache = side.with_name("mypy") if copies.library.parts else copies.packages.with_name("mypy")
    options += ["--output=json", f"--cache-dir={cache}"]
    # mypy cannot follow an editable install.
    environment = {"MYPYPATH": str(Path(transpile.__file__).parents[1])}
    # With full paths, its cache cannot take one copy's file for the other's.
    lines = _output(
        ["mypy", *options, *(str(side / file) for file in files)], side, environment
    ).splitlines()
    found = [json.loads(line) for line in lines if line.startswith("{")]
    return [
        (os.path.relpath(side / e["file"], side), e["line"], e["code"], e["message"])
        for e in found
        if e["severity"] == "error"
    ]


def _output(command: list[str], side: Path, environment: dict[str, str]) -> str:
    done = subprocess.run(
        [sys.executable, "-m", *command],
        cwd=side,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    if done.returncode not in (0, 1) or (done.returncode and not done.stdout):
        raise RuntimeError(f"{command[0]} failed: {done.stdout[-500:]}{done.stderr[-500:]}")
    return done.stdout
