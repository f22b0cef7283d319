"""What deciding ahead costs on each call, as a share of the compiled call. Takes some minutes."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import transpile
from benchmarks import cases, internals, models, subject

MODELS = ("VideoMAE", "Longformer", "EnCodec", "Qwen2-VL")


def shares(name: str, batch: int, rounds: int) -> str:
    """A row of the table. The prologue is timed inside real calls, whose caches it shares."""
    from transpile.runtime._prologue.program import Program

    spent: list[float] = []
    build = Program.build

    def timed(program: Program, *args: Any) -> Callable[[Any], Any]:
        prologue = build(program, *args)

        def run(arguments: Any) -> Any:
            began = time.perf_counter()
            found = prologue(arguments)
            spent.append(time.perf_counter() - began)
            return found

        return run

    model, inputs = models.build(name, 2, False, "cpu"), models.inputs_for(
        name, batch, False, "cpu"
    )
    expected, compiled = model(**inputs)[0], transpile.compile(model)
    with mock.patch.object(Program, "build", timed):
        for _ in range(subject.SETTLING_CALLS):
            torch.testing.assert_close(compiled(**inputs)[0], expected, rtol=1e-4, atol=1e-4)
    with internals.launches() as launched:
        compiled(**inputs)
    calls, prologues, guards = [], [], []
    with internals.ends_of_guards() as moments:
        for _ in range(rounds):
            spent.clear()
            began = time.perf_counter()
            compiled(**inputs)
            calls.append(time.perf_counter() - began)
            prologues.append(sum(spent))
            guards.append(moments[-1] - began)
    cells = [name, str(launched["graphs"]), f"{statistics.median(calls) * 1e3:.2f}"]
    return "| " + " | ".join([*cells, _share(prologues, calls), _share(guards, calls)]) + " |"


def _share(parts: list[float], calls: list[float]) -> str:
    share = statistics.median(part / call for part, call in zip(parts, calls, strict=True))
    return f"{statistics.median(parts) * 1e6:.0f} ({share:.1%})"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.prologue", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--batch", type=int, default=cases.BATCHES["small"])
    parser.add_argument("--rounds", type=int, default=500, help="default: %(default)s")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    print(
        "| Model | Graphs | Call, ms | Prologue, µs | With all guards, µs |\n|---|---|---|---|---|"
    )
    for name in options.models:
        print(shares(name, options.batch, options.rounds), flush=True)


if __name__ == "__main__":
    main()
