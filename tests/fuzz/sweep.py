"""Checks many generated programs, and writes each that fails to a file.

    python tests/fuzz/sweep.py --start 0 --count 5000
    python tests/fuzz/sweep.py --count 300 --backend inductor --via compile
    python tests/fuzz/sweep.py --count 900 --ahead
    python tests/fuzz/sweep.py --seed 17
    python tests/fuzz/sweep.py --file failures/seed_17.py

Once a failure is repaired, move its file to tests/fuzz/found/ to keep it as a test.
"""

import argparse
import functools
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import black

import transpile
from fuzz.check import Verdict, check
from fuzz.generator import generate, reads_ahead
from fuzz.shrink import shrink
from fuzz.start_up import prepare
from fuzz.worker import Worker


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.file or options.seed is not None:
        source = options.file.read_text() if options.file else generate(options.seed)
        return _show(source, options)

    prepare(options.backend, options.via)
    worker = Worker(functools.partial(check, backend=options.backend, via=options.via))
    seeds = range(options.start, options.start + options.count)
    try:
        return sweep(list(filter(reads_ahead, seeds)) if options.ahead else seeds, worker, options)
    finally:
        worker.close()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="how many seeds")
    parser.add_argument("--ahead", action="store_true", help="only those that read ahead: a third")
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--via", choices=["fix", "compile"], default="fix", help="what repairs")
    parser.add_argument("--out", type=Path, default=Path("failures"), help="for failing programs")
    parser.add_argument(
        "--shrink", type=int, metavar="N", help="shrink only N failures of each kind"
    )
    parser.add_argument("--seed", type=int, help="print and check this one program")
    parser.add_argument("--file", type=Path, help="print and check a program that was written out")
    return parser


def _show(source: str, options: argparse.Namespace) -> int:
    print(source, "# Rewritten:\n", transpile.rewrite(source).code, sep="\n", flush=True)
    verdict = check(source, options.backend, options.via)
    print(verdict)
    return int(bool(verdict.failure))


def sweep(seeds: Sequence[int], worker: Worker, options: argparse.Namespace) -> int:
    totals: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    failures: dict[str, list[int]] = {}
    began = time.monotonic()
    for seed in seeds:
        source = generate(seed)
        verdict = worker.check(source)
        totals.update(_counts(verdict))
        reasons.update(verdict.reasons)
        if verdict.unlike:
            print(f"seed {seed}: torch alone is wrong in another way: {verdict.unlike}", flush=True)
        if verdict.failure:
            print(f"seed {seed}: {verdict.failure}: {verdict.detail}", flush=True)
            failures.setdefault(verdict.failure, []).append(seed)
            _write(seed, source, verdict, options)
        if totals["programs"] % 50 == 0 or seed == seeds[-1]:
            counts = ", ".join(f"{name} {count}" for name, count in totals.items())
            print(f"{time.monotonic() - began:.0f} s: {counts}", flush=True)

    print("\nPrograms that keep a break, by reason:")
    for reason, count in reasons.most_common():
        print(f"{count:6}  {reason}")
    print("\nFailures, by kind:")
    for kind, failed in failures.items():
        print(f"{len(failed):6}  {kind}: seeds {' '.join(map(str, failed))}")
    print("", *(f"{count:6}  {name}" for name, count in totals.items()), sep="\n", flush=True)

    # Shrinking is slow, so it comes last, where interrupting it loses nothing.
    for kind, failed in failures.items():
        for seed in failed[: 0 if kind == "hang" else options.shrink]:
            _shrink(seed, kind, worker, options)
    return int(bool(failures))


def _counts(verdict: Verdict) -> dict[str, int]:
    return {
        "programs": 1,
        "rewritten": int(verdict.rewritten),
        "one graph": int(verdict.one_graph),
        "torch's own": int(verdict.torchs_own),
        "failures": int(bool(verdict.failure)),
    }


def _shrink(seed: int, kind: str, worker: Worker, options: argparse.Namespace) -> None:
    def still_fails(source: str) -> bool:
        verdict = worker.check(source)
        if verdict.failure == kind:
            _write(seed, source, verdict, options)
        return verdict.failure == kind

    shrink(generate(seed), still_fails)
    print(f"shrunk {options.out}/seed_{seed}.py", flush=True)


def _write(seed: int, source: str, verdict: Verdict, options: argparse.Namespace) -> None:
    detail = textwrap.fill(verdict.detail.replace("\\", "\\\\").replace('"""', "'''"), 100)
    title = f"Seed {seed} via {options.via} under {options.backend}: {verdict.failure}"
    docstring = f'"""{title}.\n\n{detail}\n"""'
    text = f"{docstring}\n\n# ruff: noqa\n{source}"
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"seed_{seed}.py"
    path.write_text(black.format_str(text, mode=black.Mode(line_length=100)))


if __name__ == "__main__":
    sys.exit(main())
