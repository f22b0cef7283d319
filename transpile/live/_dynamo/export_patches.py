"""Monkey-patches that change how torch behaves while it exports."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from transpile.live._dynamo import patches
from transpile.runtime import _non_strict_export
from transpile.runtime._private import logs
from transpile.runtime._private.patches import BUFFER_HOOKS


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

    with patches.DATA.replaced(property(read, store)):
        yield


@contextlib.contextmanager
def without_graph_dumps() -> Iterator[None]:
    """At a branch, torch prints the graph so far and a warning. Most are about to be repaired."""
    logger, warning = "torch.fx.experimental.symbolic_shapes", "Unable to find user code"
    with (
        logs.muting(logger, lambda record: str(record.msg).startswith(warning)),
        patches.PRINT.replaced(lambda *_, **__: None),
    ):
        yield


@contextlib.contextmanager
def without_stray_hooks() -> Iterator[None]:
    """In older releases, a failed export leaves a hook on all modules, which fails the next one."""
    hooks = BUFFER_HOOKS.current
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

    with contextlib.ExitStack() as stack:
        for patch in patches.FLOAT_COMPARISONS:
            stack.enter_context(patch.replaced(checked(patch.current)))
        yield


@contextlib.contextmanager
def minding_text() -> Iterator[None]:
    """To format a number that a branch chose gives `u0`. Only a message may make do with that."""

    def checked(show: Callable[[Any], str]) -> Callable[[Any], str]:
        def run(number: Any) -> str:
            if _non_strict_export.is_needed_as_text(number, sys._getframe(1)):
                raise GuardOnDataDependentSymNode(number.node.expr, "a number becomes text")
            return show(number)

        return run

    with contextlib.ExitStack() as stack:
        for patch in patches.NUMBER_TEXT:
            stack.enter_context(patch.replaced(checked(patch.current)))
        yield


def asserts_as_branches(is_on: bool) -> contextlib.AbstractContextManager[None]:
    """Dynamo's own form of an `assert` loses its message, and takes no notice of a `try`."""
    return torch._dynamo.config.patch(rewrite_assert_with_torch_assert=not is_on)  # type: ignore[no-any-return]
