"""Where non-strict export meets Dynamo, which traces one site for it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._higher_order_ops.utils import setup_compilation_env

from transpile.runtime._private import nodes, patches

_T = TypeVar("_T")
_SITE_SETTINGS = {
    "assume_static_by_default": True,
    "do_not_emit_runtime_asserts": True,  # export adds them to its own graph
    "replay_side_effects": True,  # to the locals of the code around the site
    "side_effect_replay_policy": "silent",
}


def capture(function: Callable[..., _T], *args: Any) -> _T:
    """Has Dynamo trace one call, and runs its graph for export to record, as `torch.cond` does."""
    # Dynamo caches by code object, and would take sizes that differ between sites to be dynamic.
    fresh = types.FunctionType(_call.__code__.replace(), globals())
    with (
        # Dynamo cannot trace the hook with which export watches buffers. No site may store one.
        patches.BUFFER_HOOKS.updated({}, clear=True),
        torch._dynamo.config.patch(_SITE_SETTINGS),
        setup_compilation_env() as backend,
        _without_export_mode() as mode,
    ):

        def with_mode(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            detach_for_data(module)
            return functools.partial(_run_under, mode, backend(module, inputs))

        return torch.compile(fresh, backend=with_mode, fullgraph=True)(function, args)  # type: ignore[no-any-return]


def detach_for_data(module: torch.fx.GraphModule) -> None:
    """Export loses track of `tensor.data`, so a read becomes `detach`."""
    for part in nodes.graph_modules(module):
        for node in (node for node in part.graph.nodes if node.target is nodes.READ_DATA):
            node.op, node.target = "call_method", "detach"
        part.recompile()


def _without_export_mode() -> AbstractContextManager[Any]:
    """It does nothing under Dynamo, but makes it lose a float that leaves the graph."""
    if isinstance(torch.overrides._get_current_function_mode(), _NonStrictTorchFunctionHandler):
        return torch.overrides._pop_mode_temporarily()
    return nullcontext(nullcontext())


def _run_under(mode: AbstractContextManager[Any], function: Callable[..., _T], *args: Any) -> _T:
    with mode:
        return function(*args)


def _call(function: Callable[..., _T], args: tuple[Any, ...]) -> _T:
    return function(*args)
