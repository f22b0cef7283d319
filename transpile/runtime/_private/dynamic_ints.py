"""Has Dynamo make a SymInt of an int on a module or in a global, as it does of an argument.

The setting must hold from the start of a trace, so the frame is traced again for it.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from typing import NoReturn

import torch
from torch._dynamo import exc

from transpile.runtime._private import backends, breaks, nodes
from transpile.runtime._private.trace import Trace

_setting = contextlib.ExitStack()
_dynamic: set[str] = set()
"""In the compilation that is under way. Dynamo compiles one frame at a time."""


def names() -> set[str]:
    return set(_dynamic)


def are_allowed(trace: Trace) -> bool:
    """Not under `dynamic=False`, nor with CUDA graphs, which are recorded for each value."""
    is_wanted = torch.compiler.config.automatic_dynamic_shapes
    return bool(is_wanted and not backends.inductor_option(trace, "triton.cudagraphs"))


def trace_again_with(trace: Trace, sources: Collection[str]) -> NoReturn:
    _end()
    _dynamic.update(sources)
    # The setting is a list with commas, from which torch strips spaces.
    patterns = [re.escape(name).replace("\\ ", r"\x20").replace(",", r"\x2c") for name in sources]
    listed = [torch.compiler.config.dynamic_sources, *(pattern + "$" for pattern in patterns)]
    patch = torch.compiler.config.patch  # type: ignore[attr-defined]
    _setting.enter_context(patch(dynamic_sources=",".join(listed)))
    callbacks = torch._dynamo.callback_handler
    if _end not in callbacks.end_callbacks:
        callbacks.register_end_callback(_end)
    breaks.forget_earlier_traces(trace)
    raise exc.RestartAnalysis(restart_reason="transpile: an int changes from call to call")


def feeding_floats(trace: Trace) -> set[str]:
    """A compiler does not keep to Python's arithmetic on a float that comes from a symbol."""
    examples = map(nodes.example, trace.output.graph.nodes)
    floats = [value.node.expr for value in examples if isinstance(value, torch.SymFloat)]
    sources = trace.output.shape_env.var_to_sources
    symbols = {symbol for number in floats for symbol in number.free_symbols}
    return _dynamic & {source.name for symbol in symbols for source in sources.get(symbol, ())}


def _end(*_: object) -> None:
    _setting.close()
    _dynamic.clear()
