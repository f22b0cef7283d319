"""Restores the gradient and autocast modes that a graph leaves on when it raises."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import GraphModule

from transpile.runtime._private import nodes
from transpile.runtime._private.backend_chain import Compiled


def _saved_modes(devices: Collection[str]) -> Callable[[], None]:
    """Returns what restores them. A graph that raises skips the end of its `no_grad` blocks."""
    has_grad, depth = torch.is_grad_enabled(), torch.autocast_increment_nesting()
    casts = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]
    torch.autocast_decrement_nesting()
    transforms = torch._C._functorch.get_dynamic_layer_stack_depth()

    def restore() -> None:
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(transforms)
        torch.set_grad_enabled(has_grad)
        for device, is_enabled, dtype in casts:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() >= depth:
            pass
        torch.clear_autocast_cache()

    return restore


def saver_for(module: GraphModule) -> Callable[[], Callable[[], None]] | None:
    """`_saved_modes` for the devices of this graph. None if it switches nothing."""
    find = functools.partial(module.graph.find_nodes, op="call_function")
    devices = {str(node.args[0]) for node in find(target=nodes.AUTOCAST_SWITCHES[0])}
    has_vmap = any(map(nodes.switches_vmap, module.graph.nodes))
    has_switches = devices or has_vmap or find(target=nodes.SET_GRAD_ENABLED)
    return functools.partial(_saved_modes, devices) if has_switches else None


def restored_on_failure(module: GraphModule, compiled: Compiled) -> Compiled:
    if (save := saver_for(module)) is None:
        return compiled

    def run(*inputs: Any) -> Any:
        restore = save()
        try:
            return compiled(*inputs)
        except BaseException:
            restore()
            raise

    return run
