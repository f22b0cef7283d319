"""Times a branch as a select, as a conditional and by default, against its graph break.

The limit for heavy arms belongs where the select starts to lose.
"""

from __future__ import annotations

import argparse
import contextlib
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

import transpile
from benchmarks.graph_stage import rounds
from transpile.runtime._branches import conditional_arms
from transpile.runtime._operators import costs


class Shape(NamedTuple):
    rows: int
    width: int
    layers: int = 1
    """In each arm."""

    def __str__(self) -> str:
        return f"{self.rows} × {self.width}" + f", {self.layers} layers" * (self.layers > 1)


SHAPES = {
    "cpu": [Shape(4, 64), Shape(16, 128), Shape(64, 128), Shape(1024, 128), Shape(1, 768)],
    "cuda": [
        *(Shape(16, 128), Shape(16, 128, 12), Shape(1, 8192)),
        *(Shape(1024, 1024), Shape(4096, 1024), Shape(4096, 2048)),
    ],
}
ROUNDS = 20
SHARES = {"select": 0.0, "conditional": 2.0, "default": None}
"""Of the limit for heavy arms, as each variant is made to count them."""


class TwoHeads(nn.Module):
    def __init__(self, trunk: nn.Module, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.trunk, self.first, self.second = trunk, first, second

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


class Unforced(TwoHeads):
    """With code of its own, which gets its original form back if the break is kept."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.trunk(x)
        hidden = self.first(hidden) if hidden[0, 0] > 0 else self.second(hidden)
        return hidden.relu()


class Row:
    def __init__(self, shape: Shape, training: bool, device: str, mode: str) -> None:
        torch.compiler.reset()
        torch.manual_seed(0)
        parts = [_stack(shape.width, n).to(device) for n in (1, shape.layers, shape.layers)]
        self._shape, self._model = shape, TwoHeads(*parts).train(training)
        self._inputs = [{"x": torch.randn(shape.rows, shape.width, device=device)}]
        self._variants: dict[str, Any] = {"break": torch.compile(Broken(*parts), mode=mode)}
        for name, share in SHARES.items():
            base = Unforced if share is None else TwoHeads
            twin = type(name, (base,), {})(*parts)  # so that they share no graph
            self._variants[name] = variant = transpile.compile(twin, mode=mode)
            with _forcing(share):
                rounds.check(self._model, {name: variant}, self._inputs)
        rounds.check(self._model, self._variants, self._inputs)

    def timed(self) -> str:
        times = rounds.side_by_side(self._model, self._variants, self._inputs, ROUNDS)
        for name in SHARES:  # or the next row would find its code rewritten
            transpile.undo(self._variants[name])
        rows, width, layers = self._shape
        cells = [self._shape, f"{2 * rows * width**2 * layers:.0e}"]
        cells += ["training" if self._model.training else "inference"]
        cells += [f"{rounds.milliseconds(times, 'break'):.2f}"]
        cells += [f"{rounds.speed(times, name, 'break').median:.2f}" for name in SHARES]
        return "| " + " | ".join(map(str, cells)) + " |"


def _stack(width: int, layers: int) -> nn.Module:
    parts = (part for _ in range(layers) for part in (nn.Tanh(), nn.Linear(width, width)))
    return nn.Sequential(*parts)[1:]


def _forcing(share: float | None) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    if share is not None:
        stack.enter_context(mock.patch.object(costs, "share_of_limit", return_value=share))
        stack.enter_context(
            mock.patch.object(conditional_arms, "_is_break_cheap", return_value=False)
        )
    return stack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    parser.add_argument("--mode", choices=("default", "reduce-overhead"), default="default")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Rows × width | FLOPs of an arm | Mode | Break, ms | Select | Conditional | Default |")
    print("|---" * 7 + "|")
    for training in (False, True):
        for shape in SHAPES[options.device]:
            print(Row(shape, training, options.device, options.mode).timed(), flush=True)


if __name__ == "__main__":
    main()
