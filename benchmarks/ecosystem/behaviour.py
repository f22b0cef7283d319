"""What worked in the untouched copy must work in the rewritten one."""

from __future__ import annotations

import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.ecosystem.libraries import Copies
from benchmarks.ecosystem.verdicts import Verdict

_PROBE = Path(__file__).with_name("probe.py")
_SCRIPTED = re.compile(r"jit\.script\w*(?:\(|\s+(?:def|class) )(\w+)")
_Errors = dict[str, dict[str, str]]
"""For each subject, what was tried for it, and the error or an empty string."""


@dataclass(frozen=True)
class _Comparison:
    tried: int
    working: int
    lost: dict[str, str]
    """What worked only before, with the error that it gives now."""

    def verdict(self, what: str) -> Verdict:
        failed_before = self.tried - self.working - len(self.lost)
        summary = f"{self.working} of {self.tried} {what}; {failed_before} failed before too"
        return Verdict(summary, [f"{name}: {error}" for name, error in self.lost.items()])


def modules_import(copies: Copies) -> Verdict:
    return _all_work(copies, "imports", _modules(copies), "modules import")


def doctests_pass(copies: Copies) -> Verdict:
    packages = tuple(f"{package}." for package in copies.library.doctests)
    modules = [module for module in _modules(copies) if f"{module}.".startswith(packages)]
    return _all_work(copies, "doctests", modules, "pass") if packages else Verdict("not run")


def scripts_compile(copies: Copies) -> Verdict:
    """TorchScript compiles callees too, so it is enough to try what was rewritten."""
    subjects = [name for file in copies.rewritten() for name in _changed_in(copies, file)]
    own = set() if copies.library.is_scriptable else _named_for_scripting(copies)
    if not copies.library.is_scriptable:  # Its models are slow to build, and none would count.
        names = ((subject, subject.partition(":")[2]) for subject in subjects)
        subjects = [subject for subject, name in names if name.islower() or name in own]
    found = _compare(copies, "scripts", subjects)
    verdict = found.verdict("rewritten functions and classes script")
    if copies.library.is_scriptable:
        return verdict
    faults = [fault for fault in verdict.faults if fault.split(":")[1] in own]
    by_chance = f"{len(found.lost) - len(faults)} scripted only before, and nothing asks for that"
    return Verdict(f"{verdict.summary}; {by_chance}", faults)


def _named_for_scripting(copies: Copies) -> set[str]:
    """By text alone, so that it shares no mistake with the analysis under test."""
    texts = ((copies.before / file).read_text(encoding="utf-8") for file in copies.files())
    return {name for text in texts for name in _SCRIPTED.findall(text)}


def _all_work(copies: Copies, task: str, subjects: list[str], what: str) -> Verdict:
    found = _compare(copies, task, subjects)
    verdict = found.verdict(what)
    is_empty = not (found.working or found.lost)
    return Verdict(verdict.summary, ["nothing works, even before"]) if is_empty else verdict


def _compare(copies: Copies, task: str, subjects: list[str]) -> _Comparison:
    """The untouched copy is asked only about subjects with a failure, which halves the time."""
    results = _probe(copies, copies.after, task, subjects)
    failing = [subject for subject, errors in results.items() if any(errors.values()) or not errors]
    new = {name: error for errors in results.values() for name, error in errors.items()}
    lost = {}
    for errors in _probe(copies, copies.before, task, failing).values():
        for name in (name for name, error in errors.items() if not error):
            if error := new.setdefault(name, "it cannot be reached"):
                lost[name] = error
    return _Comparison(len(new), list(new.values()).count(""), lost)


def _probe(copies: Copies, side: Path, task: str, subjects: list[str]) -> _Errors:
    if not subjects:
        return {}
    path = os.pathsep.join([str(side), str(copies.packages)])
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(
            [sys.executable, str(_PROBE), "errors.json"],
            input=json.dumps([task, subjects]),
            env=os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "0", "HF_HUB_OFFLINE": "1"},
            cwd=scratch,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"the probe of {side} crashed: {done.stderr[-2000:]}")
        return dict(json.loads(Path(scratch, "errors.json").read_text()))


def _modules(copies: Copies) -> list[str]:
    return [_module_of(file) for file in copies.files() if not file.endswith("__main__.py")]


def _module_of(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _changed_in(copies: Copies, file: str) -> Iterator[str]:
    old, new = (_definitions(side / file) for side in (copies.before, copies.after))
    return (f"{_module_of(file)}:{name}" for name in old if old[name] != new.get(name))


def _definitions(file: Path) -> dict[str, str]:
    """Of the module itself, also under `if` and `try`. A file that is broken has none."""
    try:
        pending: list[ast.AST] = [ast.parse(file.read_bytes())]
    except SyntaxError:
        return {}
    found: dict[str, str] = {}
    for node in pending:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = found.get(node.name, "") + ast.dump(node)
        elif not isinstance(node, ast.expr):
            pending += ast.iter_child_nodes(node)
    return found
