"""Measures how the rewriter's time and memory grow with ten times the input, for docs/figures.md.

python -m benchmarks.growth
"""

from __future__ import annotations

import argparse
import ast
import gc
import importlib.util
import multiprocessing
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from transpile.codemod.job import Job
from transpile.codemod.output.diff import unified_diff
from transpile.gc_tuning import rare_collections

FACTOR = 10
SITES = 15
_SHAPES = {
    "Branches": "if x.sum() > {n}:\n    x = x + y  # why\nelse:\n    x = x * y",
    "Branches, new variables": "if x.sum() > {n}:\n    z{n} = x + y\nelse:\n    z{n} = x * y\n"
    "x = z{n} * 2",
    "Ternaries": "x = x + y if x.sum() > {n} else x",
    "Ternaries, writes in place": "z = x + y if x.sum() > {n} else x\nx = z * 2\nx += 1",
    "Checks": "if x.isnan().any():\n    raise ValueError('step {n}')\nx = x + y",
    "Log lines": "logger.info('step %s', {n})\nx = x + y",
    "Scalar reads": "x = x / (y.max().item() + {n})",
    "Masks": "x = x + y[y > {n}].mean()",
    "Loops with `break`": "for _ in range(3):\n    if x.sum() > {n}:\n        break\n    x = x + y",
    "Refused branches": "if x.sum() > {n}:\n    x = x + torch.rand_like(x)",
}
_WARM_UP = f"import torch\ndef f(x):\n    return x + {10**80} if x.sum() > 0 else x\n"
Source = Callable[[int], str]
"""Gives the input at a scale."""


def function_of(shape: str, scale: int) -> str:
    lines = (line for n in range(SITES * scale) for line in shape.format(n=n).split("\n"))
    body = "".join(f"    {line}\n" for line in lines)
    return f"import torch\n\n\ndef forward(x: torch.Tensor, y: torch.Tensor):\n{body}    return x\n"


def repeated(source: str, scale: int) -> str:
    """Each copy has classes and functions of its own. Methods share names, as real ones do."""
    kinds = ast.FunctionDef | ast.ClassDef
    names = "|".join(node.name for node in ast.parse(source).body if isinstance(node, kinds))
    rest = source.replace("from __future__ import", "from future import")
    copies = (re.sub(rf"(?<![\w.])({names})\b", rf"\g<1>{n}", rest) for n in range(1, scale))
    return "".join([source, *copies])


def _inputs() -> Iterator[tuple[str, Source]]:
    spec = importlib.util.find_spec("transformers")
    if not (spec and spec.origin):
        raise SystemExit("transformers is not installed")
    root = Path(spec.origin).parent
    for pattern in ("**/*.py", "models/*/modeling_*.py"):
        largest = max(root.glob(pattern), key=lambda path: path.stat().st_size)
        yield f"`{largest.name}`", partial(repeated, largest.read_text(encoding="utf-8"))
    for name, shape in _SHAPES.items():
        yield name, partial(function_of, shape)


def _fix(source: str) -> int:
    """What `fix --diff` does with one file. Gives the number of sites."""
    job = Job(Path("model.py"), plain=False, line_length=88, ignore=(), keep=())
    with rare_collections():
        outcome = job.run_on(source.encode())
        if outcome.failed:
            raise SystemExit(outcome.notes[0].message)
        if outcome.changed:
            unified_diff(job.path, outcome.old, outcome.new, colour=False)
    return len(outcome.notes)


def _peak_megabytes() -> float:
    """Needs Linux. `ru_maxrss` would start at the parent's peak."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1.024e-3


def _measure(source: str, rounds: int) -> tuple[int, float, float]:
    """The sites, the least CPU time, and the memory added to a process that has loaded all."""
    _fix(_WARM_UP)
    before, times = _peak_megabytes(), []
    for _ in range(rounds):
        gc.collect()
        began = time.process_time()
        sites = _fix(source)
        times.append(time.process_time() - began)
    return sites, min(times), _peak_megabytes() - before


def _row(name: str, source: Source, rounds: int) -> str:
    results = []
    for scale in (1, FACTOR):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results.append(pool.apply(_measure, (source(scale), rounds)))
    (sites, short, low), (_, long, high) = results
    times = f"{short:.2f} s | {long:.2f} s | {long / short:.1f}"
    return f"| {name} | {sites} | {times} | {low:.1f} MB | {high:.1f} MB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each size")
    parser.add_argument("--only", default="", metavar="TEXT", help="inputs with this in their name")
    arguments = parser.parse_args()
    print("| Input | Sites | CPU time | At ten times | Ratio | Memory | At ten times |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, source in _inputs():
        if arguments.only in name:
            print(_row(name, source, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
