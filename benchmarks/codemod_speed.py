"""Times `check`, `fix` and the import hook against their peers, for docs/figures.md."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import interleaved

_IMPORT = "from transformers import LlamaForCausalLM\n"
_HOOKED = f"import transpile\ntranspile.install('transformers')\n{_IMPORT}"
_WITHOUT_REWRITER = "import sys\nassert not {'libcst', 'black'} & set(sys.modules)\n"


class Cost(NamedTuple):
    cpu: float
    """Seconds, in the process and its workers."""
    wall: float
    megabytes: float
    """The peak of the largest process."""


class Bench:
    """Runs commands with caches and .pyc files of its own."""

    def __init__(self, folder: Path, rounds: int) -> None:
        spec = importlib.util.find_spec("transformers")
        if not (spec and spec.origin):
            sys.exit("transformers is not installed; use scripts/codemod-speed")
        self.library = Path(spec.origin).parent
        self.sample = sorted(self.library.glob("models/*/modeling_*.py"))[::12][:40]
        self.folder, self.rounds = folder, rounds
        self.cache, self.bytecode = folder / "cache", folder / "bytecode"

    def run(self, *arguments: str | Path, statuses: Collection[int] = (0,)) -> Cost:
        environment = os.environ | {
            "BLACK_CACHE_DIR": str(self.cache / "black"),
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(self.bytecode),
            "TRANSPILE_CACHE_DIR": str(self.cache / "transpile"),
        }
        command, began = [sys.executable, *arguments], time.perf_counter()
        with (
            open(self.folder / "output", "wb") as output,
            open(self.folder / "errors", "wb") as errors,
            subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=output, stderr=errors
            ) as process,
        ):
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        wall = time.perf_counter() - began
        if process.returncode not in statuses:
            sys.exit(f"{arguments[:3]} failed:\n{(self.folder / 'errors').read_text()}")
        unit = 1 if sys.platform == "darwin" else 1024
        return Cost(usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss * unit / 1e6)

    def tool(self, *arguments: str | Path, cold: bool = True) -> Cost:
        """Status 1 means that the tool found something."""
        if cold:
            shutil.rmtree(self.cache, ignore_errors=True)
        return self.run("-m", *arguments, statuses=(0, 1))

    def fresh_sample(self) -> list[Path]:
        copy = self.folder / "sample"
        copy.mkdir(exist_ok=True)
        return [Path(shutil.copyfile(file, copy / file.name)) for file in self.sample]

    def medians(self, *variants: Callable[[], Cost]) -> list[float]:
        """The CPU seconds of each, from interleaved rounds."""
        times: list[list[float]] = [[] for _ in variants]
        for index in interleaved(range(len(variants)), self.rounds):
            times[index].append(variants[index]().cpu)
        return list(map(statistics.median, times))


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _faster(subject: str, ours: float, other: float, peer: str) -> str:
    result = f"{other / ours:.2f} times as fast"
    return _row(subject, f"{ours:.2f} s", f"{peer}, {other:.2f} s", result)


def _slower(subject: str, ours: float, other: float, peer: str) -> str:
    result = f"{ours / other:.2f} times as long"
    return _row(subject, f"{ours:.2f} s", f"{peer}, {other:.2f} s", result)


def _sample(bench: Bench) -> Iterator[str]:
    def fix() -> Cost:
        return bench.tool("transpile", "fix", *bench.fresh_sample())

    def pyupgrade() -> Cost:
        return bench.tool("pyupgrade", "--py310-plus", *bench.fresh_sample())

    fix(), pyupgrade()  # These write the .pyc files that an installation would.
    cold, peer = bench.medians(fix, pyupgrade)
    lines = sum(file.read_bytes().count(b"\n") for file in bench.sample)
    subject = f"{len(bench.sample)} files, {lines:,} lines"
    yield _faster(f"Cold `fix`, {subject}", cold, peer, "pyupgrade")

    files = bench.fresh_sample()
    (cold,) = bench.medians(lambda: bench.tool("transpile", "check", *files))
    (warm,) = bench.medians(lambda: bench.tool("transpile", "check", *files, cold=False))
    yield _faster("Warm `check`, those files", warm, cold, "cold")


def _one_file(bench: Bench) -> Iterator[str]:
    files = sorted(bench.fresh_sample(), key=lambda file: file.stat().st_size)
    bench.tool("transpile", "check", "--output-format", "json", *files)
    findings = json.loads((bench.folder / "output").read_bytes())["findings"]
    fixable = {Path(f["path"]) for f in findings if f["status"] == "fixable"}
    bench.tool("black", "--check", files[0])

    def median_of(group: list[Path], kind: str) -> str:
        file = group[len(group) // 2]
        ours, black = bench.medians(
            lambda: bench.tool("transpile", "check", file),
            lambda: bench.tool("black", "--check", file),
        )
        subject = f"Cold `check`, a file of {len(file.read_bytes().splitlines()):,} lines {kind}"
        return _faster(subject, ours, black, "`black --check`")

    yield median_of([file for file in files if file not in fixable], "with nothing to fix")
    yield median_of([file for file in files if file in fixable], "with repairs")


def _library(bench: Bench) -> Iterator[str]:
    copy = bench.folder / "library" / "transformers"
    shutil.copytree(bench.library, copy, ignore=shutil.ignore_patterns("__pycache__"))
    lines = sum(file.read_bytes().count(b"\n") for file in copy.rglob("*.py"))
    bench.tool("transpile", "fix", "--jobs", "2", *bench.fresh_sample()[:2])  # For .pyc files.
    cold = bench.tool("transpile", "check", copy)
    (warm,) = bench.medians(lambda: bench.tool("transpile", "check", copy, cold=False))
    yield _faster(f"Warm `check`, transformers, {lines:,} lines", warm, cold.cpu, "cold")

    fix = bench.tool("transpile", "fix", copy)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    figures = f"{fix.wall:.1f} s on the clock", f"CPU, {fix.cpu:.1f} s"
    result = f"{fix.cpu / fix.wall:.2f} of {cores} cores busy"
    yield _row("Cold `fix`, transformers", *figures, result)
    peak = max(cold.megabytes, fix.megabytes)
    yield _row("The largest process in these", "", "", f"{peak:.0f} MB")


def _hook(bench: Bench) -> Iterator[str]:
    def without_bytecode(script: str, under: Path) -> Cost:
        shutil.rmtree(bench.cache, ignore_errors=True)
        shutil.rmtree(bench.bytecode / under.relative_to(under.anchor), ignore_errors=True)
        return bench.run("-c", script)

    root = Path(bench.library.anchor)
    hooked, plain = bench.medians(
        lambda: without_bytecode(_HOOKED, root), lambda: without_bytecode(_IMPORT, root)
    )
    subject = "Cold hooked import, no .pyc files"
    yield _slower(f"{subject} at all", hooked, plain, "plain")

    bench.run("-c", _HOOKED)
    warm, unhooked = bench.medians(
        lambda: bench.run("-c", _HOOKED + _WITHOUT_REWRITER), lambda: bench.run("-c", _IMPORT)
    )
    without_bytecode(_HOOKED, bench.library)  # The rewriter's own are written here.
    cold, uncompiled = bench.medians(
        lambda: without_bytecode(_HOOKED, bench.library),
        lambda: without_bytecode(_IMPORT, bench.library),
    )
    yield _slower(f"{subject} for transformers", cold, uncompiled, "plain")
    yield _slower("Warm hooked import", warm, unhooked, "plain")


_PARTS = {"sample": _sample, "file": _one_file, "library": _library, "hook": _hook}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--rounds", type=int, default=3, help="runs behind each median")
    options = parser.parse_args()
    peers = ("transformers", "torch", "pyupgrade", "black", "libcst")
    versions = (f"{name} {importlib.metadata.version(name)}" for name in peers)
    print(f"Python {sys.version.split()[0]}", *versions, sep=", ", end="\n\n")
    print("| Run | transpile | Against | Result |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.rounds)
        for part in options.parts:
            for row in _PARTS[part](bench):
                print(row, flush=True)


if __name__ == "__main__":
    main()
