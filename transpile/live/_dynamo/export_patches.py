"""Monkey-patches that change how torch behaves while it exports."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from transpile.live._dynamo import patches
from transpile.live.files import is_users_code
from transpile.runtime._private import logs, nodes
from transpile.runtime._private.patches import BUFFER_HOOKS

_ITEMS = torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default
PACK_SEQUENCE, PAD_SEQUENCE = torch._pack_padded_sequence, torch._pad_packed_sequence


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
def around_text(around: Callable[..., str]) -> Iterator[None]:
    """`around(show, value, spec)` formats a symbolic number or a fake tensor."""

    def checked(show: Callable[..., str]) -> Callable[..., str]:
        def run(value: Any, spec: str | None = None) -> str:
            return around(show, value, spec)

        return run

    with contextlib.ExitStack() as stack:
        for patch in patches.TEXT:
            stack.enter_context(patch.replaced(checked(patch.current)))
        yield


@contextlib.contextmanager
def around_class(class_of: Callable[[Any], type]) -> Iterator[None]:
    """It gives a symbolic number's `__class__`, which `isinstance` asks for after `type`."""

    def read(number: Any, name: str) -> Any:
        return class_of(number) if name == "__class__" else object.__getattribute__(number, name)

    with contextlib.ExitStack() as stack:
        for patch in patches.NUMBER_ATTRIBUTES:
            stack.enter_context(patch.replaced(read))
        yield


def asserts_as_branches(is_on: bool) -> contextlib.AbstractContextManager[None]:
    """Dynamo's own form of an `assert` loses its message, and takes no notice of a `try`."""
    return torch._dynamo.config.patch(rewrite_assert_with_torch_assert=not is_on)  # type: ignore[no-any-return]


@contextlib.contextmanager
def noting_symbols(note: Callable[[Any], None]) -> Iterator[None]:
    """`note` hears of each new symbol whose value depends on data."""

    def create(plain: Any, *args: Any, **kwargs: Any) -> Any:
        number = plain(*args, **kwargs)
        for symbol in free_unbacked_symbols(number):
            note(symbol)
        return number

    with contextlib.ExitStack() as stack:
        for patch in patches.NEW_SYMBOLS:
            stack.enter_context(patch.wrapped(create))
        yield


def around_reads(
    number_of: Callable[[torch.Tensor], Any], resized: Callable[[Any, Any], Any]
) -> contextlib.AbstractContextManager[object]:
    """`number_of` may stand in for `item`, and `resized(result, args)` for an unknown size.

    What they call is recorded.
    """

    def record(plain: Any, mode: Any, operator: Any, is_early: bool, args: Any, kwargs: Any) -> Any:
        if is_early and operator in _ITEMS:
            with mode:
                if (number := number_of(args[0])) is not None:
                    return number
        result = plain(mode, operator, is_early, args, kwargs)
        if is_early and free_unbacked_symbols([one.shape for one in nodes.tensors_in(result)]):
            with mode:
                return resized(result, args)
        return result

    return patches.RECORD_OPERATOR.wrapped(record)


def watching_writes(check: Callable[[Any], None]) -> contextlib.AbstractContextManager[object]:
    """`check` gets each tensor that a recorded operator is about to write to."""

    def record(plain: Any, mode: Any, operator: Any, is_early: bool, args: Any, kwargs: Any) -> Any:
        if is_early and operator._schema.is_mutable and args and torch.is_tensor(args[0]):
            with mode:
                check(args[0])
        return plain(mode, operator, is_early, args, kwargs)

    return patches.RECORD_OPERATOR.wrapped(record)


def as_if_compiled(is_in: Callable[[str, int], bool]) -> contextlib.AbstractContextManager[object]:
    """Code at such lines takes the path that it has for Dynamo."""
    plain, thread = patches.IS_COMPILING.current, threading.get_ident()

    def is_compiling() -> bool:
        if plain():  # Dynamo traces no further
            return True
        caller = sys._getframe(1)
        return threading.get_ident() == thread and is_in(caller.f_code.co_filename, caller.f_lineno)

    return patches.IS_COMPILING.replaced(is_compiling)


def around_tolist(around: Callable[..., Any]) -> contextlib.AbstractContextManager[object]:
    """`around(run, tensor)` gives the list."""
    return patches.TOLIST.wrapped(lambda plain, tensor: around(lambda: plain(tensor), tensor))


def substituting(
    substitutes: Mapping[Any, Callable[..., Any]],
) -> contextlib.AbstractContextManager[object]:
    """Each stands in for a function of torch, which it gets ahead of the arguments."""

    def redirect(plain: Any, mode: Any, function: Any, args: Any, kwargs: Any) -> Any:
        redirected, args, kwargs = plain(mode, function, args, kwargs)
        if function in substitutes:
            return functools.partial(substitutes[function], redirected), args, kwargs
        return redirected, args, kwargs

    return patches.REDIRECT.wrapped(redirect)


def answering(answer: Callable[[Any, Any], Any]) -> contextlib.AbstractContextManager[object]:
    """`answer(shape_env, expr)` is asked where torch lacks a value. It may give None."""

    def evaluate(plain: Any, shape_env: Any, expr: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return plain(shape_env, expr, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if (outcome := answer(shape_env, expr)) is None:
                raise
            return outcome

    return patches.EVALUATION.wrapped(evaluate)


def noting_guards(note: Callable[[Any], None]) -> contextlib.AbstractContextManager[object]:
    """`note` hears of each claim about dynamic sizes that the trace comes to rely on."""

    def evaluate(plain: Any, shape_env: Any, *args: Any, **kwargs: Any) -> Any:
        count = len(shape_env.guards)
        outcome = plain(shape_env, *args, **kwargs)
        for guard in shape_env.guards[count:]:
            note(guard.expr)
        return outcome

    return patches.EVALUATION.wrapped(evaluate)


def traced_line() -> tuple[str, int] | None:
    """The model's line that Dynamo is tracing."""
    return _innermost(TracingContext.extract_stack())


def line_of(error: BaseException) -> tuple[str, int] | None:
    """The one that it was tracing when it raised `error`."""
    return _innermost(getattr(error, "real_stack", None) or ())


def _innermost(stack: Any) -> tuple[str, int] | None:
    own = [f for f in stack if is_users_code(f.filename)]
    return (own[-1].filename, own[-1].lineno) if own else None


def around_conversions(around: Callable[..., Any]) -> contextlib.AbstractContextManager[object]:
    """`around(module, convert)` stands for `module.to(...)` and the like, on fake parameters."""

    def apply(plain: Any, module: torch.nn.Module, convert: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(one, FakeTensor) for one in module.parameters()):
            return around(module, convert)
        return plain(module, convert, *args, **kwargs)

    return patches.CONVERT_MODULE.wrapped(apply)


@contextlib.contextmanager
def without_checks_of_packed_sequences() -> Iterator[None]:
    def check(plain: Any, layer: Any, input: Any, hidden: Any, batch_sizes: Any) -> None:
        if not isinstance(batch_sizes, FakeTensor):
            plain(layer, input, hidden, batch_sizes)

    with contextlib.ExitStack() as stack:
        for patch in patches.CHECK_RNN_ARGUMENTS:
            stack.enter_context(patch.wrapped(check))
        yield
