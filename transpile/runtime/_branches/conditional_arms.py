"""Finds the arms that may run only when taken: those that draw or checkpoint, and heavy ones."""

from __future__ import annotations

import functools
import inspect
from types import CodeType

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._devices import syncs
from transpile.runtime._graph import outlining, random_ops
from transpile.runtime._operators import audit, costs
from transpile.runtime._operators.safe_operands import Harmless
from transpile.runtime._private import (
    autograd,
    backend_chain,
    backends,
    breaks,
    broken_frames,
    conditional,
    disk_cache,
    nodes,
    replays,
    subgraph_lowering,
    surroundings,
)
from transpile.runtime._private.arms import Arm
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal

_DRAWS = "an arm draws random numbers"
_IS_HEAVY = "an arm is too heavy to run when not taken"
_SHARE_OF_CHEAP_BREAK = 0.1
"""Of the limit for heavy arms. From here on, `benchmarks.arm_cost` finds such a break faster."""


def _is_possible(trace: Trace) -> bool:
    return not (surroundings.is_in_transform(trace) or surroundings.is_exporting(trace))


def _is_break_cheap(trace: Trace, arm: Arm) -> bool:
    """Whether it needs no sync, and Dynamo would resume after it with no caller to split."""
    is_select_wanted = backends.runs_graph_passes(trace) or autograd.active_ddp() is not None
    if is_select_wanted or any(map(syncs.is_on_accelerator, arm.nodes)):
        return False
    frames = [one for code, one in broken_frames.around(trace, {}) if not _only_forwards(code)]
    return len(frames) == 1 and not (frames[0].is_eager or surroundings.break_is_fatal(trace))


def _only_forwards(code: CodeType) -> bool:
    """Our entry frame, torch's, or a decorator: `return model(*args, **kwargs)` has no graph."""
    return bool(code.co_flags & inspect.CO_VARARGS) and not code.co_names


def _checkpoints(trace: Trace, arm: Arm) -> dict[Node, list[Node]]:
    """Its calls of `checkpoint`, with their nodes. A conditional can hold them, and no select."""
    calls = filter(conditional.is_checkpoint, arm.nodes)
    return {
        node: list(
            filter(nodes.is_call, surroundings.nodes_of_subgraph(trace, node.all_input_nodes[0]))
        )
        for node in (calls if _is_possible(trace) else ())
    }


def check(trace: Trace, arm: Arm) -> dict[Node, Harmless]:
    """As `audit.check_arm`, which would also refuse what a conditional makes safe."""
    enclosed = _checkpoints(trace, arm)
    for inner in enclosed.values():
        audit.check_arm(inner, may_draw=True)
        if audit.outer_writes(inner):
            raise Refusal("an arm writes in place under `checkpoint`")
    others = [
        n for n in arm.nodes if n not in enclosed and enclosed.keys().isdisjoint(n.all_input_nodes)
    ]
    return audit.check_arm(others, may_draw=_is_possible(trace))


def begin(trace: Trace, arm: Arm, taken: Node) -> Node | None:
    """If the arm needs a conditional, gives the node for `outlining.mark`."""
    if not _is_possible(trace):
        return None
    cost = costs.share_of_limit(map(replays.replay_of, arm.nodes))
    draws = any(map(random_ops.may_draw, arm.nodes))
    is_checkpointed = bool(_checkpoints(trace, arm))
    is_required = draws or is_checkpointed
    if cost > _SHARE_OF_CHEAP_BREAK and not is_required and _is_break_cheap(trace, arm):
        raise Refusal("the break splits only one function, which is faster than any repair")
    # Such a DDP raises if a parameter gets no gradient, and a select gives it zeros.
    may_skip_arm = trace.has_prologue and not (
        torch.is_grad_enabled() and autograd.expects_all_gradients()
    )
    if not (is_required or cost > 1):
        return None
    if may_skip_arm:
        raise Refusal("an arm costs more to run for nothing than to decide ahead")
    cause = _DRAWS if draws else "an arm calls `checkpoint`" if is_checkpointed else _IS_HEAVY
    is_last_chance = surroundings.break_is_fatal(trace)
    is_saved = torch.is_grad_enabled() and any(map(nodes.needs_gradient, arm.nodes))
    if (is_required or is_saved) and not is_last_chance and backends.uses_cuda_graphs(trace):
        raise Refusal(f"{cause}, and no CUDA graph would hold the conditional around it")
    start = outlining.begin(arm.nodes[0], taken)
    finish = functools.partial(_outline, trace, start, cause, is_last_chance and not is_required)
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
    subgraph_lowering.mend(trace)
    if trace.is_first("conditionals"):
        backend_chain.compile_under(trace, lambda: disk_cache.allowing_conditionals(module))
