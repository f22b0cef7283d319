"""Changes to how torch behaves while it exports."""

from __future__ import annotations

import contextlib
import logging
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import (
    FakeTensor,
)
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    free_unbacked_symbols,
)

from transpile.runtime._private import nodes

_F = TypeVar("_F", bound=Callable[..., Any])


def never_compiled(function: _F) -> _F:
    """Dynamo leaves `function` alone, and all that it calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


@contextlib.contextmanager
def recording_data(is_of_model: Callable[[types.FrameType], bool], on_store: Any) -> Iterator[None]:
    """Export loses track of `tensor.data`. So a read becomes `detach`, and a store is reported."""
    plain: Any = torch.Tensor.data

    def read(tensor: FakeTensor) -> Any:
        return tensor.detach() if is_of_model(sys._getframe(1)) else plain.__get__(tensor)

    def store(tensor: FakeTensor, value: torch.Tensor) -> None:
        if is_of_model(caller := sys._getframe(1)):
            on_store(caller)
        plain.__set__(tensor, value)

    with mock.patch.object(FakeTensor, "data", property(read, store), create=True):
        yield


def detach_for_data(module: torch.fx.GraphModule) -> None:
    """The same in a graph of Dynamo's."""
    for inner in module.modules():
        if isinstance(inner, torch.fx.GraphModule):
            for node in (node for node in inner.graph.nodes if node.target is nodes.READ_DATA):
                node.op, node.target = "call_method", "detach"
            inner.recompile()


@contextlib.contextmanager
def without_graph_dumps() -> Iterator[None]:
    """At a branch, torch prints the graph so far and a warning. Most are about to be repaired."""

    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Unable to find user code")

    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    logger.addFilter(is_news)
    try:
        with mock.patch("torch.export._trace.print", lambda *_, **__: None, create=True):
            yield
    finally:
        logger.removeFilter(is_news)


@contextlib.contextmanager
def without_stray_hooks() -> Iterator[None]:
    """In older releases, a failed export leaves a hook on all modules, which fails the next one."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    before = set(hooks)
    try:
        yield
    finally:
        for key in hooks.keys() - before:
            if str(getattr(hooks[key], "__module__", "")).startswith("torch."):
                del hooks[key]


@contextlib.contextmanager
def minding_nan() -> Iterator[None]:
    """torch takes `x != x` to be false for a float that it has read from a tensor."""

    def checked(compare: Callable[[Any, Any], object]) -> Callable[[Any, Any], object]:
        def run(first: Any, second: Any) -> object:
            caller = sys._getframe(1)
            package = str(caller.f_globals.get("__name__")).partition(".")[0]
            is_model = caller.f_code.co_name == "run_node" or package not in ("torch", "transpile")
            is_self = isinstance(second, torch.SymFloat) and first.node.expr == second.node.expr
            if is_model and is_self and free_unbacked_symbols(first):
                raise GuardOnDataDependentSymNode(first.node.expr, "a float may be NaN")
            return compare(first, second)

        return run

    names = ("__eq__", "__ge__", "__le__", "__ne__")
    methods: Any = {name: checked(getattr(torch.SymFloat, name)) for name in names}
    with mock.patch.multiple(torch.SymFloat, **methods):
        yield


def asserts_as_branches(is_on: bool) -> contextlib.AbstractContextManager[None]:
    """Dynamo's own form of an `assert` loses its message, and takes no notice of a `try`."""
    return torch._dynamo.config.patch(rewrite_assert_with_torch_assert=not is_on)  # type: ignore[no-any-return]
