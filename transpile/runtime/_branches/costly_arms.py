"""Cost check: a heavy arm is decided ahead, goes into `torch.cond`, or keeps its break."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._devices import syncs
from transpile.runtime._export import cond_fallback
from transpile.runtime._graph import node_tags
from transpile.runtime._operators import audit, costs, mutations
from transpile.runtime._private import autograd, breaks, nodes, replays, surroundings
from transpile.runtime._private.arms import Arm
from transpile.runtime._private.operators import EFFECT
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal

_TOO_HEAVY = "an arm is too heavy to run when not taken, and `torch.cond` cannot hold it: "
_WORTH_A_GUARD = 0.02
"""The share of the limit for heavy arms that is about what a prologue costs."""


def watch(trace: Trace, arms: tuple[Arm, Arm], predicate: Node) -> None:
    if surroundings.is_in_transform(trace) or surroundings.is_exporting(trace):
        return
    work = [list(map(replays.replay_of, arm.nodes)) for arm in arms]
    # Such a DDP raises if a parameter gets no gradient, and a select gives it zeros.
    may_skip_arm = trace.has_prologue and not (
        torch.is_grad_enabled() and autograd.expects_all_gradients()
    )
    if may_skip_arm and any(costs.is_heavy(one, _WORTH_A_GUARD) for one in work):
        raise Refusal("an arm costs more to run for nothing than to decide ahead")
    if not any(map(costs.is_heavy, work)):
        return
    obstacle = _obstacle([node for arm in arms for node in arm.nodes])
    is_optional = surroundings.break_is_fatal(trace)
    if obstacle and not is_optional:
        raise Refusal(_TOO_HEAVY + obstacle)
    if not obstacle:
        breaks.after_other_checks(trace, functools.partial(_outline, trace, predicate, is_optional))


def _obstacle(arm_nodes: list[Node]) -> str | None:
    tensors = nodes.tensors_of(arm_nodes)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "it needs gradients"
    has_effects = any(node.target in (EFFECT, nodes.ASSERT_ASYNC) for node in arm_nodes)
    if has_effects or audit.outer_writes(arm_nodes):
        return "it checks, logs or writes in place"
    switches = (nodes.SET_GRAD_ENABLED, *nodes.AUTOCAST_SWITCHES)
    devices = {tensor.device.type for tensor in tensors}
    if any(map(torch.is_autocast_enabled, devices)) or any(n.target in switches for n in arm_nodes):
        return "it runs under autocast, or switches gradients"
    return None


def _outline(trace: Trace, predicate: Node, is_optional: bool, module: GraphModule) -> None:
    """Moves all that the selects on `predicate` need into the two branches of one `cond`."""
    copies = [user for user in predicate.users if syncs.origin_of(user) is predicate]
    users = sorted(user for one in (predicate, *copies) for user in one.users)
    selects = [user for user in users if node_tags.is_select(user) and user.users]
    if not selects:
        return
    sides = [_ancestors_after(predicate, [s.args[side] for s in selects]) for side in (1, 2)]
    moved = {*selects, *sides[0], *sides[1]}
    used = [source for node in (*sides[0], *sides[1]) for source in node.all_input_nodes]
    used += [side for select in selects for side in select.args[1:]]  # type: ignore[misc]
    operands = [source for source in dict.fromkeys(used) if source not in moved]
    if obstacle := _layout_obstacle(predicate, selects, moved, operands):
        if is_optional:
            return
        raise Refusal(_TOO_HEAVY + obstacle)
    syncs.add_syncs(trace, syncs.is_on_accelerator(predicate))
    graph = module.graph
    with graph.inserting_before(max(selects).next):
        results = [[select.args[side] for select in selects] for side in (1, 2)]
        branches = cond_fallback.add_branches(module, predicate, operands, sides, results)
        chosen = graph.call_function(nodes.COND, (predicate, *branches, tuple(operands)))
        chosen.meta["example_value"] = tuple(map(nodes.example, selects))
        for index, select in enumerate(selects):
            select.replace_all_uses_with(nodes.add(graph, operator.getitem, chosen, index))
    for node in reversed(graph.nodes):
        if (node in moved or node in copies) and not node.users:
            graph.erase_node(node)
    module.recompile()


def _ancestors_after(start: Node, results: list[Any]) -> list[Node]:
    return sorted(nodes.ancestors(results, stop=lambda node: node <= start or not _can_move(node)))


def _can_move(node: Node) -> bool:
    return nodes.is_call(node) or node.op == "get_attr"


def _layout_obstacle(
    predicate: Node, selects: list[Node], moved: set[Node], operands: list[Node]
) -> str | None:
    examples = list(map(nodes.example, operands))
    tensors = nodes.tensors_in(examples)
    if not all(isinstance(value, torch.Tensor | torch.SymInt) for value in examples):
        return "it takes a SymFloat or a tuple"
    if len(set(map(nodes.storage, tensors))) < len(tensors):
        return "it takes two views of one tensor"
    if not all(nodes.example(select).is_contiguous() for select in selects):
        return "its result is not contiguous"
    if any(user < max(selects) for select in selects for user in select.users):
        return "one of its results is used before another is made"
    last = max(selects)
    between = [n for n in predicate.graph.nodes if predicate < n < last and n not in moved]
    return "it writes in place" if mutations.written_by_any(between) else None
