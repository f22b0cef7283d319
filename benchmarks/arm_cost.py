"""Times a branch as a select and as a conditional, against its graph break, as its arms grow.

The limit for heavy arms belongs where the select starts to lose.
"""

from __future__ import annotations

import math
from unittest import mock

import torch
from torch import nn

import transpile
from benchmarks.graph_stage import rounds
from transpile.runtime._operators import costs

WIDTH, ROWS, ROUNDS = 128, (16, 64, 256, 1024), 30
LIMITS = {"select": math.inf, "conditional": 1}


class TwoHeads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk, self.first, self.second = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.trunk(x)
        if hidden[0, 0] > 0:
            hidden = self.first(hidden)
        else:
            hidden = self.second(hidden)
        return hidden.relu()


class Broken(TwoHeads):
    """With code of its own, which no repair changes."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.trunk(x)
        if hidden[0, 0] > 0:
            hidden = self.first(hidden)
        else:
            hidden = self.second(hidden)
        return hidden.relu()


def speedups(rows: int, training: bool) -> list[str]:
    torch.compiler.reset()
    model, x = TwoHeads().train(training), torch.randn(rows, WIDTH)
    twin = Broken().train(training)
    twin.trunk, twin.first, twin.second = model.trunk, model.first, model.second
    variants = {"break": torch.compile(twin)}
    for name, limit in LIMITS.items():
        # Options that differ keep the two from sharing a graph.
        variants[name] = transpile.compile(model, dynamic=False if limit == 1 else None)
        with mock.patch.dict(costs.MOST_WASTED_FLOPS, cpu=limit), torch.set_grad_enabled(training):
            variants[name](x=x)
    times = rounds.side_by_side(model, variants, [{"x": x}], ROUNDS)
    return [str(rounds.speed(times, name, "break")) for name in LIMITS]


def main() -> None:
    torch.set_num_threads(1)
    print("| FLOPs of an arm | Mode | Select | Conditional |\n|---|---|---|---|")
    for training in (False, True):
        for rows in ROWS:
            mode = "training" if training else "inference"
            cells = f"{2 * rows * WIDTH**2:.1e}", mode, *speedups(rows, training)
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
