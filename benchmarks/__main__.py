"""Measures transpile against eager mode, torch.compile, its capture flags and a repair by hand."""

from __future__ import annotations

import argparse
import importlib.metadata
import itertools
import math
import subprocess
import sys
from pathlib import Path

from benchmarks import cases, jobs, tables, workers
from benchmarks.cases import Case
from benchmarks.figures import Row
from benchmarks.measure import Bench, Record
from benchmarks.results import Results

CASES = {"models": cases.CASES, "depth": cases.DEEP_CASES, "pretrained": cases.PRETRAINED_CASES}
DEFAULT_PARTS = ("models", "depth", "sites")
MODES = ("default", "reduce-overhead")
_TIMED = (*cases.COMPILED, cases.CONTROL, cases.REWRITTEN)
_PAIR = (cases.TORCH, cases.OURS)


def main() -> None:
    options = _options()
    options.folder.mkdir(parents=True, exist_ok=True)
    workers.configure(options.folder, options.device)
    for mode in options.modes or (MODES if options.device == "cuda" else MODES[:1]):
        bench = Bench(options.folder, options.device, mode, options.rounds, options.jobs)
        results = Results(options.folder / f"{options.device}, {mode}", options.resume)
        _show(f"## {options.device}, mode {mode}: medians and quartiles")
        if chosen := _chosen("models", options):
            _models(bench, results, chosen, ["small"] if options.small else list(cases.BATCHES))
        if chosen := _chosen("depth", options):
            _against_torch("Deep models", bench, results, chosen)
        if chosen := _chosen("pretrained", options):
            brief = bench._replace(rounds=max(2, bench.rounds // 5))
            _against_torch("Pretrained models", brief, results, chosen)
        if "sites" in options.parts and mode == "default":
            _sites(bench, results)


def _models(bench: Bench, results: Results, chosen: list[Case], sizes: list[str]) -> None:
    cold = _cold(bench, results, chosen, cases.COMPILED)
    rows = _rows(bench, results, chosen, sizes, _TIMED)
    by_size = {size: [row for row in rows if row.size == size] for size in sizes}
    shown = (cases.EAGER, cases.FLAGS, cases.OURS, cases.HAND)
    for size in sizes:
        _show(tables.speeds(f"Batch of {cases.BATCHES[size]}", by_size[size], shown))
    _show(tables.noise(rows), tables.launches(by_size["small"], "graphs", cases.COMPILED))
    if bench.mode == "reduce-overhead":
        _show(tables.launches(rows, "CUDA graphs", cases.COMPILED))
    _show(tables.memory(rows, (cases.EAGER, *cases.COMPILED)))
    _show(tables.compile_times(cold, by_size["small"], cases.COMPILED))
    _show(tables.disk_cache(by_size["small"], cases.COMPILED))
    _show(tables.eager_overhead(rows), tables.notes(cold, rows))


def _against_torch(title: str, bench: Bench, results: Results, chosen: list[Case]) -> None:
    cold = _cold(bench, results, chosen, _PAIR)
    rows = _rows(bench, results, chosen, ["small"], _PAIR)
    _show(tables.speeds(title, rows, (cases.EAGER, cases.OURS)))
    _show(tables.launches(rows, "graphs", _PAIR))
    if bench.mode == "reduce-overhead":
        _show(tables.launches(rows, "CUDA graphs", _PAIR))
    _show(tables.memory(rows, (cases.EAGER, *_PAIR)))
    _show(tables.compile_times(cold, rows, _PAIR), tables.disk_cache(rows, _PAIR))
    _show(tables.notes(cold, rows))


def _sites(bench: Bench, results: Results) -> None:
    eager = results.get("sites in eager mode", bench.sites, "in_eager_mode")
    compiled = results.get("sites in a graph", bench.sites, "in_graph")
    _show(tables.microseconds("One site in eager mode, on the CPU", eager))
    _show(tables.microseconds("One site under Inductor, on the CPU", compiled))


def _cold(
    bench: Bench, results: Results, chosen: list[Case], variants: tuple[str, ...]
) -> tables.Cold:
    def measure(pair: tuple[Case, str]) -> Record:
        return results.get(f"{pair[0].name}; cold; {pair[1]}", bench.cold, *pair)

    records = iter(jobs.run(measure, itertools.product(chosen, variants), bench.jobs))
    return {case: {variant: next(records) for variant in variants} for case in chosen}


def _rows(
    bench: Bench, results: Results, chosen: list[Case], sizes: list[str], variants: tuple[str, ...]
) -> list[Row]:
    def measure(pair: tuple[str, Case]) -> Row:
        size, case = pair
        name = f"{case.name}; {size}"
        return Row(case, size, results.get(name, bench.latency, case, size, variants))

    at_once = math.ceil(bench.jobs / len(set(variants) & set(cases.COMPILED)))
    return jobs.run(measure, itertools.product(sizes, chosen), at_once)


def _chosen(part: str, options: argparse.Namespace) -> list[Case]:
    among = CASES[part] if part in options.parts else ()
    named = (case for case in among if not options.models or case.model in options.models)
    return [case for case in named if not options.only or options.only in case.name]


def _show(*blocks: str) -> None:
    print(*filter(None, blocks), sep="\n\n", end="\n\n", flush=True)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu", help="cuda adds mode reduce-overhead")
    names = dict.fromkeys(case.model for part in CASES.values() for case in part)
    add("--models", nargs="+", choices=list(names))
    add("--only", choices=("inference", "training"))
    add("--modes", nargs="+", choices=MODES, help="of torch.compile")
    add(
        "--parts",
        nargs="+",
        choices=(*CASES, "sites"),
        default=DEFAULT_PARTS,
        help="default: all but pretrained, which downloads 1 GB from Hugging Face",
    )
    add("--rounds", type=int, default=100, help="default: %(default)s; pretrained takes a fifth")
    add("--small", action="store_true", help="leave out the large batch")
    add("--jobs", type=int, default=1, help="compilations at once; timings never overlap")
    add("--resume", action="store_true", help="keep the results that the folder already has")
    add("--folder", type=Path, default=Path("build/benchmark"), help="for results and caches")
    options = parser.parse_args()
    options.folder = options.folder.resolve()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    needed = {case.library for part in CASES for case in _chosen(part, options)}
    for library in sorted({"transformers", *needed}):
        if (version := _version(library)) != cases.PINS[library]:
            parser.error(f"it needs {library} {cases.PINS[library]}, and found {version}")
    if options.device == "cuda" and not _has_cuda():
        parser.error("--device cuda: torch finds no CUDA device")
    return options


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "none"


def _has_cuda() -> bool:
    """Asks another process, so that this one holds nothing on the device."""
    question = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", question]).returncode == 0


if __name__ == "__main__":
    main()
