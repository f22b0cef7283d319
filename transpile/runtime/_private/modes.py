"""torch's switches: those that a graph leaves on when it raises, and those of the backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch._functorch._aot_autograd import graph_compile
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


def saver_for(module: GraphModule) -> Callable[[], Callable[[], None]] | None:
    """`saved_modes` for the devices of this graph. None if it switches nothing."""
    find = functools.partial(module.graph.find_nodes, op="call_function")
    devices = {str(node.args[0]) for node in find(target=nodes.AUTOCAST_SWITCHES[0])}
    has_switches = devices or find(target=nodes.SET_GRAD_ENABLED)
    return functools.partial(saved_modes, devices) if has_switches else None


def _restoring(module: GraphModule, compiled: hooks.Compiled) -> hooks.Compiled:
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


def cached_apart(tag: str) -> AbstractContextManager[object]:
    """For a change to a compilation that the keys of torch's disk caches do not cover."""
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=f"{config.cache_key_tag} {tag}")  # type: ignore[no-any-return]


@contextmanager
def without_donated_buffers() -> Iterator[None]:
    """A compiled backward that overwrites what was saved for it raises on `retain_graph=True`.

    torch's own setting would have to stay off while `backward` runs.
    """
    with (
        cached_apart("without donated buffers"),
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", return_value=[]),
    ):
        yield


def eager_random_numbers() -> AbstractContextManager[object]:
    """While Inductor compiles under this, it leaves the draws to torch's own kernels."""
    return torch._inductor.config.patch(fallback_random=True)  # type: ignore[no-any-return]


def eager_rounding() -> AbstractContextManager[object]:
    """Has Inductor round the 16-bit result of each operator."""
    return torch._inductor.config.patch(emulate_precision_casts=True)  # type: ignore[no-any-return]
