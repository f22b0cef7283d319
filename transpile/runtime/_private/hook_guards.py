"""Dynamo's guards on the empty hook tables of modules, which it leaves out by default.

A submodule that ran as Python, because of a break, saw the hooks that it got later. So a repaired
graph needs them. Each costs time on every call, and a module has six tables.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder
from torch.fx import GraphModule

from transpile.runtime._private import nodes

_WITH_KWARGS = "_with_kwargs"


def are_asked_for() -> bool:
    return not torch._dynamo.config.skip_nnmodule_hook_guards


def turned_on() -> contextlib.AbstractContextManager[object]:
    return torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)  # type: ignore[no-any-return]


def thin(output: Any, module: GraphModule, are_needed: bool) -> None:
    """Drops those that the finished graph does not need."""
    empty = GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
    guards = {guard.name: guard for guard in output.guards if guard.create_fn is empty}
    switches = module.graph.find_nodes(op="call_function", target=nodes.SET_GRAD_ENABLED)
    has_gradients = torch.is_grad_enabled() or bool(switches)
    for name, guard in guards.items():
        is_implied = name.endswith(_WITH_KWARGS) and name.removesuffix(_WITH_KWARGS) in guards
        is_idle = guard.originating_source.member.startswith("_backward") and not has_gradients
        if is_implied or is_idle or not are_needed:
            output.guards.inner.discard(guard)
