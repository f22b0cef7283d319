"""Gradient masking: a hook on the graph's autograd node drops what eager mode does not give.

That is far cheaper than isolating the graph, and as good where nothing watches the inputs.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from transpile.runtime._autograd.output_edges import EdgePlan
from transpile.runtime._devices.host_reads import Flags
from transpile.runtime._private import autograd, frames

_State = tuple[EdgePlan, Flags, list[int], list[int]]


def attach(plan: EdgePlan, results: list[Any], flags: Flags, wants_all: bool) -> None:
    """With `wants_all`, every input is to get a gradient."""
    live, given = [], [-1]
    reaching = plan.edges(None if wants_all else flags).results
    for result, position in enumerate(plan.positions):
        if result in reaching and results[position].requires_grad:
            live.append(result)
        elif results[position].requires_grad:
            results[position] = results[position].detach()
    tensors = [results[plan.positions[result]] for result in live]
    has_choice = len(plan.positions) > 1
    may_drop = tensors and plan.optional_inputs
    if may_drop and not wants_all and (has_choice or plan.unused_edges(flags, -1)):
        tensors[0].grad_fn.register_hook(functools.partial(_drop, plan, flags, given))
    if tensors and (has_choice or plan.gates.depend_on_flags):
        switches = None if plan.gates.position is None else results[plan.gates.position]
        with autograd.gradients_on():
            made = _differentiated((plan, flags, live, given), switches, *tensors)
        for result, tensor in zip(live, made, strict=True):
            results[plan.positions[result]] = tensor


@frames.never_compiled
def _drop(
    plan: EdgePlan, flags: Flags, given: list[int], gradients: tuple[Any, ...], _: object
) -> tuple[Any, ...]:
    kept = list(gradients)
    for edge in plan.unused_edges(flags, given[0]):
        kept[edge] = None
    return tuple(kept)


class _Differentiated(torch.autograd.Function):
    """Sees which results have gradients, before the graph's own node fills in zeros."""

    @staticmethod
    def forward(ctx: Any, state: _State, _: object, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.state = state
        return tuple(map(Tensor.detach, results))  # a view could not be written in place

    @staticmethod
    @frames.never_compiled
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, flags, live, given = ctx.state
        given[0] = sum(1 << r for r, one in zip(live, gradients, strict=True) if one is not None)
        return None, plan.gates.switches(given[0], flags), *gradients


_differentiated = autograd.applier(_Differentiated)
