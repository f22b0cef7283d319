"""Runs the tests that need a GPU, the runtime's without and with CUDA graphs, and the benchmark.

Exits with 0 if every part passed, 1 if one failed or ran out of time, and 2 without a device.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpu_environment
from gpu_environment import ROOT, WHEELS

_TESTS = {
    "kinds": "tests/device/test_real_*.py",
    "runtime": "tests/runtime/test_*.py",
    "cuda-graphs": "tests/runtime/test_*.py",
}
PARTS = [*_TESTS, "benchmark"]
_RESTART = 70  # tests/device/on_device.py ends a process that has lost its device with this


class Part:
    def __init__(self, name: str, python: str, options: argparse.Namespace) -> None:
        self._name, self._python, self._options = name, python, options
        self._device = "cpu" if options.rehearse else "cuda"
        self._folder = options.folder / self._device / name
        self._deadline = time.monotonic() + options.seconds
        self._is_cut_short = False

    def run(self) -> tuple[bool, str]:
        """Whether it passed, and a summary."""
        if not self._options.resume:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True, exist_ok=True)
        has_passed, summary = self._tests() if self._name in _TESTS else self._benchmark()
        if self._is_cut_short:
            return False, f"{summary}; out of time, go on with --resume"
        return has_passed, summary

    def _tests(self) -> tuple[bool, str]:
        for journal in self._folder.glob("*.jsonl"):
            lines = journal.read_text().splitlines(keepends=True)
            if lines and json.loads(lines[-1])[1] == "unfinished":  # The time ran out during it.
                journal.write_text("".join(lines[:-1]))
        with ThreadPoolExecutor(self._options.jobs) as pool:
            statuses = list(pool.map(self._test_shard, range(self._options.jobs)))
        outcomes = {}
        for journal in sorted(self._folder.glob("*.jsonl")):
            outcomes.update(map(json.loads, journal.read_text().splitlines()))
        for shard, status in enumerate(statuses):
            if status not in (None, 0, 1, 5):  # pytest's for passed, failed and nothing left
                outcomes[f"shard {shard}, with status {status}"] = "failed"
        failed = [
            test for test, outcome in outcomes.items() if outcome not in ("passed", "skipped")
        ]
        for test in failed:
            print(outcomes[test].upper(), test)
        counts = collections.Counter(outcomes.values())
        summary = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
        return "passed" in counts and not failed, summary or "no test ran"

    def _test_shard(self, shard: int) -> int | None:
        """Each has its own process, which is replaced after a device-side assert or a crash."""
        journal = self._folder / f"{shard}.jsonl"
        journal.touch()
        command = ["pytest", "-p", "on_device", "-p", "no:cacheprovider", "-q", "--tb=short"]
        command += [f"--device={self._device}", f"--journal={journal}", "-k", self._options.k]
        command += ["--shard", str(shard), str(self._options.jobs)]
        command += ["--cuda-graphs"] * (self._name == "cuda-graphs")
        command += map(str, sorted(ROOT.glob(_TESTS[self._name])))
        while True:
            before = journal.stat().st_size
            status = self._execute(command, journal.with_suffix(".log"))
            has_ended_early = status is not None and (status == _RESTART or status < 0)
            if not has_ended_early or journal.stat().st_size == before:
                return status

    def _benchmark(self) -> tuple[bool, str]:
        log = self._folder / "benchmark.log"
        command = ["benchmarks", "--device", self._device, "--modes", "reduce-overhead"]
        command += ["--parts", "models", "--jobs", str(self._options.jobs)]
        command += ["--folder", str(self._folder), "--resume"]
        log.unlink(missing_ok=True)
        status = self._execute([*command, "--rounds", "2" if self._options.rehearse else "20"], log)
        print(log.read_text() if log.exists() else "")
        paths = (path for path in self._folder.glob("*, */*.json") if "; cold;" not in path.name)
        rows = [json.loads(path.read_text()) for path in paths]
        if errors := [row["ours"]["error"] for row in rows if "error" in row["ours"]]:
            return False, f"transpile.compile failed: {errors[0]}"
        return status == 0, "measured" if status == 0 else "not measured"

    def _execute(self, module: list[str], log: Path) -> int | None:
        """The exit status, or None if the part's time is over."""
        paths = [str(ROOT / "tests" / "device"), *filter(None, [os.environ.get("PYTHONPATH")])]
        threads = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        environment = os.environ | threads | {"PYTHONPATH": os.pathsep.join(paths)}
        if (seconds := self._deadline - time.monotonic()) > 0:
            with log.open("a") as output:
                process = subprocess.Popen(
                    [self._python, "-m", *module],
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env=environment,
                    start_new_session=True,
                )
            try:
                return process.wait(seconds)
            except subprocess.TimeoutExpired:
                pass
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with its workers and compilers
                process.wait()
        self._is_cut_short = True
        return None


def main() -> int:
    options = parse(sys.argv[1:])
    if options.download_wheels:
        gpu_environment.download_wheels(options.download_wheels)
        return 0
    if not options.rehearse and not gpu_environment.has_cuda():
        print(f"scripts/gpu: the torch of {sys.executable} finds no CUDA device", file=sys.stderr)
        return 2
    try:
        python = gpu_environment.interpreter(options.folder)
    except subprocess.CalledProcessError:
        print(f"scripts/gpu: set-up failed. Is {WHEELS} filled? See --help", file=sys.stderr)
        return 1
    card = "'the CPU, as a rehearsal'" if options.rehearse else "torch.cuda.get_device_name()"
    subprocess.run([python, "-c", f"import torch; print('torch', torch.__version__, 'on', {card})"])
    verdicts = []
    for name in options.parts or PARTS:
        began = time.monotonic()
        has_passed, summary = Part(name, python, options).run()
        verdicts.append(has_passed)
        verdict = "passed" if has_passed else "FAILED"
        print(f"{name} {verdict} in {time.monotonic() - began:.0f} s: {summary}", flush=True)
    print(f"Logs are in {options.folder}")
    return 0 if all(verdicts) else 1


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"by default all of: {', '.join(PARTS)}")
    add("--rehearse", action="store_true", help="run the same steps on the CPU")
    add("--resume", action="store_true", help="keep the results that the parts already have")
    add("--seconds", type=float, default=540, help="for each part; default: %(default)s")
    add("--jobs", type=int, default=os.cpu_count(), help="processes at once; default: one a core")
    add("-k", default="", metavar="EXPRESSION", help="choose tests, as with pytest")
    add("--folder", type=Path, default=ROOT / "build" / "gpu", help="for logs and results")
    add(
        "--download-wheels",
        metavar="PYTHON_VERSION",
        help="only fill build/wheels, which is to be taken to a machine that has no network",
    )
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; there are {', '.join(PARTS)}")
    options.folder = options.folder.resolve()
    return options


if __name__ == "__main__":
    sys.exit(main())
