"""The one chain of wrappers around Dynamo's call of the backend, and around what that returns."""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from transpile.runtime._private import aot_compilers, patches
from transpile.runtime._private.frames import RUNTIME_PACKAGE
from transpile.runtime._private.trace import Trace

Compiled = Callable[..., Any]
Wrapper = Callable[[GraphModule, Compiled], Compiled]
Context = Callable[[], contextlib.AbstractContextManager[object]]


class Stage(enum.IntEnum):
    """Innermost first. Links of one stage nest in the order in which they were added."""

    # While the backend compiles.
    WATCH = enum.auto()
    RETRY = enum.auto()
    SETTINGS = enum.auto()
    # On each call of the compiled graph.
    EXPORTED_NUMBERS = enum.auto()
    EXPORTED_COPIES = enum.auto()
    AUTOCAST = enum.auto()
    SYSTEM_ERRORS = enum.auto()
    GRAPH_WRAPPER = enum.auto()
    ROLLBACK = enum.auto()
    GRADIENT_FLAGS = enum.auto()
    EAGER_FALLBACK = enum.auto()  # gives None for results, which the stages inside cannot take
    GRAD_FN_NAMES = enum.auto()  # must see the inputs before any stage detaches them


def compile_under(trace: Trace, context: Context, stage: Stage = Stage.SETTINGS) -> None:
    def link(inner: Compiled, module: GraphModule, inputs: list[Any]) -> Any:
        with context():
            return inner(module, inputs)

    _links(trace).append((stage, link))


def compile_both_under(trace: Trace, context: Context) -> None:
    """Also the backward graph, which is compiled only when it first runs."""

    def compile_backward(compiler: Compiled, *args: Any) -> Any:
        with context():
            return compiler(*args)

    compile_under(trace, context)
    compile_under(trace, lambda: aot_compilers.wrapping("bw_compiler", compile_backward))


def wrap(trace: Trace, stage: Stage, wrapper: Wrapper) -> None:
    """Puts plain Python around the function that the backend makes of the graph."""
    _links(trace).append((stage, lambda inner, module, args: wrapper(module, inner(module, args))))


def _links(trace: Trace) -> list[tuple[Stage, Compiled]]:
    key = f"backend chain of {RUNTIME_PACKAGE}"  # another copy may have other stages
    links = trace.shared(key, list[tuple[Stage, Compiled]])

    def run(backend: Compiled, module: GraphModule, inputs: list[Any]) -> Any:
        for _, link in sorted(links, key=operator.itemgetter(0)):
            backend = functools.partial(link, backend)
        return backend(module, inputs)

    if not links:
        patches.BACKEND.wrap(trace.output, run)
    return links
