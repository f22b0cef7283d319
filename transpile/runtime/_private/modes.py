"""Puts back the switches that a graph leaves on when it raises."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import GraphModule

from transpile.runtime._private import hooks, nodes
from transpile.runtime._private.supported import RELEASE
from transpile.runtime._private.trace import Trace


def saved_modes(devices: Collection[str]) -> Callable[[], None]:
    """Returns what restores them. A graph that raises skips the end of its `no_grad` blocks."""
    has_grad, depth = torch.is_grad_enabled(), torch.autocast_increment_nesting()
    casts = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]
    torch.autocast_decrement_nesting()

    def restore() -> None:
        torch.set_grad_enabled(has_grad)
        for device, is_enabled, dtype in casts:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() >= depth:
            pass
        torch.clear_autocast_cache()

    return restore


def end_autocast_on_failure(trace: Trace) -> None:
    """Later releases do this themselves."""
    if RELEASE < (2, 13) and trace.is_first("autocast on failure"):
        hooks.wrap_compiled(trace, _restoring)


def _restoring(module: GraphModule, compiled: hooks.Compiled) -> hooks.Compiled:
    entries = module.graph.find_nodes(op="call_function", target=nodes.AUTOCAST_SWITCHES[0])
    devices = {str(node.args[0]) for node in entries}

    def run(*inputs: Any) -> Any:
        restore = saved_modes(devices)
        try:
            return compiled(*inputs)
        except BaseException:
            restore()
            raise

    return run if devices else compiled
