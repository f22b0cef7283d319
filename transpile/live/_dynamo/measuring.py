"""What `explain` needs from torch to run a model on the side, and to leave no trace of that."""

from __future__ import annotations

import collections
import contextlib
import copy
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._dynamo import eval_frame as _c_frames
from torch._dynamo import convert_frame, eval_frame, pgo, utils

from transpile.live._dynamo import capture_flags, patches
from transpile.runtime._private import releases, surroundings

Backend = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
"""The dicts in which a module keeps what look like its attributes."""
ISOLATED = {"isolate_recompiles": True} if releases.ISOLATES_COMPILES else {}
"""Options with which a compiled object keeps to itself which frames it has given up."""
BUFFER_MARKS = ("_is_buffer", "persistent")
"""What `nn.Buffer` notes on a tensor, for the moment when it is assigned to a module."""


def is_mark(attribute: object) -> bool:
    """Whether it is one that Dynamo leaves on what it has seen."""
    return str(attribute).startswith(("_dynamo", "__dynamo", "_torchdynamo"))


def uncompiled(model: Any) -> Any:
    """What was handed to `torch.compile`, if `model` came from there."""
    while True:
        if isinstance(model, eval_frame.OptimizedModule):
            model = model._orig_mod
        elif isinstance(model, types.MethodType) and model.__name__ == "_call_impl":
            model = model.__self__  # as from `Module.compile`
        elif isinstance(model, types.MethodType):
            return types.MethodType(uncompiled(model.__func__), model.__self__)
        elif (inner := eval_frame.innermost_fn(model)) is not model:
            model = inner
        else:
            return model


def drop_own_compiled_call(module: torch.nn.Module) -> None:
    """Undoes `Module.compile`, if it has been called."""
    vars(module).pop("_compiled_call_impl", None)


def compiled_look_alike(module: torch.nn.Module, wrap: Callable[[Any], Any]) -> torch.nn.Module:
    """Has the attributes and the `state_dict` of a compiled `module`. `wrap` is its compiler."""
    wrapper: Any = torch._dynamo.optimize("eager")(module)
    wrapper.forward, wrapper.dynamo_ctx = wrap(module), wrap
    return wrapper  # type: ignore[no-any-return]


def backend_for(backend: Any, mode: str | None, options: Any, dynamic: bool | None) -> Backend:
    """The compiler that `torch.compile` makes of these arguments."""
    if mode is not None and options is not None:
        raise ValueError("give either mode or options, not both")
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    try:
        return torch._TorchCompileWrapper(backend, mode, options, dynamic)
    except torch._dynamo.exc.InvalidBackend:
        raise ValueError(f"unknown backend {backend!r}") from None


def ended_at(graph: torch.fx.GraphModule) -> traceback.FrameSummary | None:
    """Where a break cut `graph` short, if one did."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    return reason.user_stack[-1] if reason and reason.graph_break and reason.user_stack else None


@contextlib.contextmanager
def compiling_aside(*, inductor: bool, capture: bool) -> Iterator[None]:
    """What is compiled meanwhile neither learns from earlier compilations nor affects later ones.

    `capture` turns on the flags that `fullgraph=True` implies.
    """
    with convert_frame.compile_lock:
        # A frame that Dynamo once gave up on would hide its breaks. It has no graph to lose.
        in_use = _with_graphs()
        _forget(but=in_use)
        sizes = patches.DYNAMIC_SIZES.current
        _forget_sizes()
    counters, reasons = copy.deepcopy(utils.counters), list(utils.graph_break_reasons)
    try:
        with (
            # Else a backward pass could not keep a graph that the user still needs.
            torch._functorch.config.patch(donated_buffer=False),
            # Inductor has random numbers of its own.
            torch._inductor.config.patch({"fallback_random": True} if inductor else {}),
            torch._dynamo.config.patch(capture_flags.FLAGS if capture else {}),
        ):
            yield
    finally:
        with convert_frame.compile_lock:
            _forget(but=in_use)
            patches.DYNAMIC_SIZES.set(pgo, sizes)
        utils.counters.clear()
        utils.counters.update(counters)
        utils.graph_break_reasons[:] = reasons


def forget_sizes_and_skips() -> None:
    """What Dynamo learns in one compiled object, it applies to all.

    It makes a size dynamic once it has seen two values, and skips a frame that it once gave up.
    """
    _forget_sizes()
    if not ISOLATED:
        with convert_frame.compile_lock:
            _forget(but=_with_graphs())


def _forget_sizes() -> None:
    patches.DYNAMIC_SIZES.set(pgo, collections.defaultdict(pgo.CodeState))


def _with_graphs() -> dict[int, types.CodeType]:
    return {id(code): code for code in _met() if releases.has_graphs(code)}


def _met() -> list[types.CodeType]:
    return [code for reference in convert_frame.input_codes.seen if (code := reference())]


def _forget(but: dict[int, types.CodeType]) -> None:
    for code in _met():
        if id(code) not in but:
            _c_frames.reset_code(code)


def version(tensor: torch.Tensor) -> int | None:
    """How often it has been written. Autograd refuses a saved tensor whose count has moved."""
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, count: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def as_plain_tensors() -> contextlib.AbstractContextManager[object]:
    """Within it, a subclass such as an uninitialised parameter does not intercept calls."""
    return torch._C.DisableTorchFunctionSubclass()


def is_transformed() -> bool:
    """Whether tensors are those of a trace or of `vmap`, which mean nothing once that has ended."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or surroundings.is_in_function_transform()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )
