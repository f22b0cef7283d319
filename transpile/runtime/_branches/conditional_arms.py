"""Finds the arms that may run only when they are taken: those that draw, and heavy ones."""

from __future__ import annotations

import functools

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._devices import syncs
from transpile.runtime._graph import outlining, random_ops
from transpile.runtime._operators import costs
from transpile.runtime._private import (
    autograd,
    backends,
    breaks,
    nodes,
    replays,
    surroundings,
)
from transpile.runtime._private.arms import Arm
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal

_WORTH_A_GUARD = 0.02
"""The share of the limit for heavy arms that is about what a prologue costs."""
_DRAWS = "an arm draws random numbers"
_IS_HEAVY = "an arm is too heavy to run when not taken"


def is_possible(trace: Trace) -> bool:
    return not (surroundings.is_in_transform(trace) or surroundings.is_exporting(trace))


def begin(trace: Trace, arm: Arm, taken: Node) -> Node | None:
    """If the arm needs a conditional, gives the node for `outlining.mark`."""
    if not is_possible(trace):
        return None
    work = list(map(replays.replay_of, arm.nodes))
    draws, is_heavy = any(map(random_ops.may_draw, arm.nodes)), costs.is_heavy(work)
    # Such a DDP raises if a parameter gets no gradient, and a select gives it zeros.
    may_skip_arm = trace.has_prologue and not (
        torch.is_grad_enabled() and autograd.expects_all_gradients()
    )
    if may_skip_arm and (draws or costs.is_heavy(work, _WORTH_A_GUARD)):
        raise Refusal("an arm costs more to run for nothing than to decide ahead")
    if not (draws or is_heavy):
        return None
    cause, is_last_chance = _DRAWS if draws else _IS_HEAVY, surroundings.break_is_fatal(trace)
    is_saved = torch.is_grad_enabled() and any(map(nodes.needs_gradient, arm.nodes))
    if (draws or is_saved) and not is_last_chance and backends.uses_cuda_graphs(trace):
        raise Refusal(f"{cause}, and no CUDA graph would hold the conditional around it")
    start = outlining.begin(arm.nodes[0], taken)
    finish = functools.partial(_outline, trace, start, cause, is_last_chance and not draws)
    breaks.after_other_checks(trace, finish)
    return start


def _outline(trace: Trace, start: Node, cause: str, is_optional: bool, module: GraphModule) -> None:
    is_sync = syncs.is_on_accelerator(start)
    try:
        outlining.outline(start, module)
    except Refusal as refusal:
        if is_optional:
            return
        raise Refusal(f"{cause}, and no conditional can hold it: {refusal}") from None
    syncs.add_syncs(trace, is_sync)
