"""Leaves a compiled graph one autograd node, and drops the gradients that eager mode does not give.

That is far cheaper than isolating the graph, and as good where nothing watches the inputs.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from transpile.runtime._autograd.output_edges import Wiring
from transpile.runtime._devices.host_reads import Flags
from transpile.runtime._private import autograd, frames


def attach(wiring: Wiring, results: list[Any], flags: Flags | None) -> None:
    """`flags` is None if every input is to get a gradient."""
    live, given = [], [-1]
    reaching = wiring.edges(flags).results
    for result, position in enumerate(wiring.positions):
        if result in reaching and results[position].requires_grad:
            live.append(result)
        elif results[position].requires_grad:
            results[position] = results[position].detach()
    tensors = [results[wiring.positions[result]] for result in live]
    has_choice = len(wiring.positions) > 1
    may_drop = tensors and wiring.optional_inputs
    if may_drop and flags is not None and (has_choice or wiring.unused_edges(flags, -1)):
        tensors[0].grad_fn.register_hook(functools.partial(_drop, wiring, flags, given))
    if tensors and has_choice:
        switches = None if wiring.gates.position is None else results[wiring.gates.position]
        with autograd.gradients_on():
            made = _differentiated(wiring, live, given, switches, *tensors)
        for result, tensor in zip(live, made, strict=True):
            results[wiring.positions[result]] = tensor


@frames.never_compiled
def _drop(
    wiring: Wiring, flags: Flags, given: list[int], gradients: tuple[Any, ...], _: object
) -> tuple[Any, ...]:
    kept = list(gradients)
    for edge in wiring.unused_edges(flags, given[0]):
        kept[edge] = None
    return tuple(kept)


class _Differentiated(torch.autograd.Function):
    """Sees which results have gradients, before the graph's own node fills in zeros."""

    @staticmethod
    def forward(
        ctx: Any, wiring: Wiring, live: list[int], given: list[int], _: object, *results: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.state = wiring, live, given
        return tuple(map(Tensor.detach, results))  # a view could not be written in place

    @staticmethod
    @frames.never_compiled
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        wiring, live, given = ctx.state
        given[0] = sum(1 << r for r, one in zip(live, gradients, strict=True) if one is not None)
        return None, None, None, wiring.gates.switches(given[0]), *gradients


_differentiated = autograd.applier(_Differentiated)
