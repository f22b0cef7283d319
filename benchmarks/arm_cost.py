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

SHAPES, ROUNDS = ((16, 128), (64, 128), (256, 128), (1024, 128), (1, 256), (1, 768)), 30
LIMITS = {"select": math.inf, "conditional": 1}


class TwoHeads(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.trunk, self.first, self.second = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.trunk(x)
        hidden = self.first(hidden) if hidden[0, 0] > 0 else self.second(hidden)
        return hidden.relu()


class Broken(TwoHeads):
    """With code of its own, which no repair changes."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.trunk(x)
        hidden = self.first(hidden) if hidden[0, 0] > 0 else self.second(hidden)
        return hidden.relu()


def speedups(rows: int, width: int, training: bool) -> list[str]:
    torch.compiler.reset()
    model, x = TwoHeads(width).train(training), torch.randn(rows, width)
    twin = Broken(width).train(training)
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
    print("| Rows × width | FLOPs of an arm | Mode | Select | Conditional |\n|---|---|---|---|---|")
    for training in (False, True):
        for rows, width in SHAPES:
            mode = "training" if training else "inference"
            size = f"{rows} × {width}", f"{2 * rows * width**2:.0e}"
            cells = *size, mode, *speedups(rows, width, training)
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
