"""Dynamo's guards on the empty hook tables of modules, which it leaves out by default.

A submodule that ran as Python, because of a break, saw the hooks that it got later. So a repaired
graph needs them. Each costs time on every call, and a module has six tables.
"""

from __future__ import annotations

import torch
from torch._dynamo.guards import GuardBuilder
from torch.fx import GraphModule

from transpile.runtime._private import nodes
from transpile.runtime._private.trace import Trace

_WITH_KWARGS = "_with_kwargs"


def add(trace: Trace, module: GraphModule) -> None:
    """Puts in those that the finished graph needs."""
    guards, empty = trace.output.guards, GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
    tables = {guard.name: guard.originating_source for guard in guards if guard.create_fn is empty}
    switches = module.graph.find_nodes(op="call_function", target=nodes.SET_GRAD_ENABLED)
    has_gradients = torch.is_grad_enabled() or bool(switches)
    for name, table in tables.items():
        is_implied = name.endswith(_WITH_KWARGS) and name.removesuffix(_WITH_KWARGS) in tables
        is_idle = table.member.startswith("_backward") and not has_gradients
        if not (is_implied or is_idle):
            guards.add(table.make_guard(GuardBuilder.SEQUENCE_LENGTH), collect_debug_stack=False)
