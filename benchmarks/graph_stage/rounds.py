"""Times variants of one model side by side, once they are seen to agree."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from benchmarks import timing
from benchmarks.figures import Figure

Times = dict[str, list[float]]
Inputs = Mapping[str, torch.Tensor]


def check(model: torch.nn.Module, variants: Mapping[str, Any], inputs: Sequence[Inputs]) -> None:
    """Each variant must give `model`'s results on all of `inputs`."""
    step = _step_of(model)
    for variant in variants.values():
        for given in (*inputs, *inputs):  # A model may set itself up on its first call.
            torch.testing.assert_close(step(variant, given), step(model, given), **_CLOSE)


def side_by_side(
    model: torch.nn.Module, variants: Mapping[str, Any], inputs: Sequence[Inputs], rounds: int
) -> Times:
    """Checks the variants, and times them on the first of `inputs`."""
    check(model, variants, inputs)
    clock = timing.clock_for(next(iter(inputs[0].values())).device.type)
    times: Times = {name: [] for name in variants}
    for name in timing.interleaved(variants, rounds):
        call = functools.partial(_step_of(model), variants[name], inputs[0])
        times[name].append(timing.per_call(call, clock))
    return times


def milliseconds(times: Times, variant: str) -> float:
    return statistics.median(times[variant]) * 1e3


def speed(times: Times, variant: str, base: str) -> Figure:
    return Figure.of([other / own for own, other in zip(times[variant], times[base], strict=True)])


_CLOSE: dict[str, Any] = {"atol": 1e-3, "rtol": 1e-3}


def _step_of(model: torch.nn.Module) -> Callable[..., Any]:
    return functools.partial(_train, model) if model.training else _infer


def _infer(variant: Callable[..., Any], inputs: Inputs) -> torch.Tensor:
    with torch.no_grad():
        return _first(variant(**inputs))


def _train(model: torch.nn.Module, variant: Callable[..., Any], inputs: Inputs) -> Any:
    loss = _first(variant(**inputs)).sum()
    return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)[0]


def _first(result: Any) -> torch.Tensor:
    return result if torch.is_tensor(result) else result[0]
