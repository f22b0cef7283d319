"""Intercepts Dynamo's frame conversion, at the moment that a frame is to be compiled.

Nothing of the frame has run by then, so an attempt can be thrown away and made again.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

import torch
from torch._C._dynamo import eval_frame as native
from torch._dynamo import convert_frame, decorators, eval_frame, exc, trace_rules
from torch._dynamo.types import ConvertFrameReturn

from transpile.live._dynamo import patches
from transpile.live._dynamo.conversion_watch import LOCK
from transpile.live.files import is_internal
from transpile.live.torchs_compile import torchs_compile, unwrapped_compile
from transpile.runtime._private import selftest
from transpile.runtime._private.frames import never_compiled_alone

Converted = ConvertFrameReturn
Convert = Callable[[], Converted]
Handler = Callable[[Any, Convert], Converted]
"""It is given Dynamo's view of the frame."""
Wrap = Callable[[Any], Any]
"""Makes a compiled object of a module, a function or a class."""
Enter = Callable[[], Callable[[], object]]
"""Runs as a compiled call begins, and gives what is to run as it ends."""
CompiledModule = eval_frame.OptimizedModule
FORESEEN_ERRORS = (exc.TorchRuntimeError, IndexError)
"""An operator has raised on fake tensors. Dynamo passes an IndexError on as it is."""
InternalError = exc.InternalTorchDynamoError
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SKIP_ALL_FRAMES = native._FrameExecStrategy(native._FrameAction.SKIP, native._FrameAction.SKIP)

selftest.run()
selftest.require(
    {
        convert_frame: "FRAME_COMPILE_COUNTER",
        decorators: "_nonrecursive_disable_wrapper_code",
        eval_frame: "_stance innermost_fn",
        native: "reset_code set_code_exec_strategy set_eval_frame",
        torch._C._autograd: "_top_saved_tensors_default_hooks",
        torch.compiler.config: "dynamic_sources unbacked_sources",
    }
)


class EagerCalls(Protocol):
    def is_idle(self, frame: Any) -> bool:
        """Whether the frame runs as Python, and what it calls is compiled."""

    def takes(self, frame: Any, caller: types.FrameType | None) -> bool:
        """Whether the frame runs in eager mode, with all that it calls. Asked if this is true."""


def intercepted(
    handler: Handler,
    model: Any,
    options: dict[str, Any],
    *on_call: Enter,
    eager_calls: EagerCalls | None = None,
) -> Wrap | None:
    """`torch.compile(**options)`, with each frame going through `handler`. None if it is off."""
    # A framework's wrapper of `torch.compile` may mark a module, and is to see no stand-in.
    if isinstance(model, torch.nn.Module):
        module = torchs_compile(model, **options)
    else:
        module = unwrapped_compile(torch.nn.Module(), **options)
    if not isinstance(module, CompiledModule):
        return None
    callback: Any = module.dynamo_ctx.callback
    # torch looks into this object, so it stays in place.
    patches.CONVERT.set(callback, _Intercepting)
    callback.handler, callback.eager_calls = handler, eager_calls
    module.dynamo_ctx.enter_exit_hooks.extend(on_call)
    return module.dynamo_ctx


class _Intercepting(convert_frame.CatchErrorsWrapper):
    handler: Handler
    eager_calls: EagerCalls | None

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> Converted:
        # torch makes this test on the frame above its own, which is now ours.
        if sys._getframe(1).f_code is decorators._nonrecursive_disable_wrapper_code:
            return Converted(apply_to_code=False)
        # Compiled code has more locals than the coroutine has room for, and overruns its memory.
        if frame.f_code.co_flags & _ASYNC:
            return Converted(apply_to_code=False)
        # No verdict is left on the code, which other compiled objects share.
        if self.eager_calls and self.eager_calls.is_idle(frame):
            return uncompiled_this_time()
        if self.eager_calls and self.eager_calls.takes(frame, _caller(sys._getframe(1))):
            return Converted(_SKIP_ALL_FRAMES, apply_to_code=False)
        convert, counts = super().__call__, convert_frame.FRAME_COMPILE_COUNTER

        def attempt() -> Converted:
            count = counts[frame_state.get("_id")]
            try:
                return convert(frame, cache_entry, frame_state)
            except BaseException:
                if "_id" in frame_state:  # this count has a limit
                    counts[frame_state["_id"]] = count
                raise

        with LOCK:
            return self.handler(frame, attempt)


def _caller(frame: types.FrameType | None) -> types.FrameType | None:
    """The nearest one of the program or a package, within the compiled call."""
    while frame and is_internal(file := frame.f_code.co_filename):
        frame = None if file == eval_frame.__file__ else frame.f_back
    return frame


def has_code(converted: Converted) -> bool:
    return converted.guarded_code is not None


def uncompiled_this_time() -> Converted:
    """The frame runs as Python, and what it calls is compiled."""
    return Converted(apply_to_code=False)


def compile_no_more(code: types.CodeType) -> None:
    """Graphs that exist still run. Other calls run as Python, and what they call is compiled."""
    action = native._FrameAction
    native.set_code_exec_strategy(code, native._FrameExecStrategy(action.RUN_ONLY, action.DEFAULT))


def may_compile() -> bool:
    """False under a stance such as `fail_on_recompile`."""
    return bool(eval_frame._stance.stance == "default")


def forget(code: types.CodeType) -> bool:
    """Drops the graphs of `code` and any mark to skip it, unless another thread may be in them."""
    for thread, top in sys._current_frames().items():
        frame: types.FrameType | None = top if thread != threading.get_ident() else None
        while frame:
            if frame.f_code.co_filename == eval_frame.__file__:
                return False
            frame = frame.f_back
    native.reset_code(code)
    return True


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Our own work must not be compiled when it runs inside another compiled call."""
    prior = native.set_eval_frame(None)
    try:
        yield
    finally:
        native.set_eval_frame(prior)


def uncompiled(model: Any) -> Any:
    """What `torch.compile` was given, if `model` came from there."""
    return model._orig_mod if isinstance(model, CompiledModule) else eval_frame.innermost_fn(model)


def posing_as(wrapper: Any, compiled: Any) -> Any:
    """Lets torch see through `wrapper` as it does through the compiled function."""
    call, kind = uncompiled(compiled), cast(Any, torch.nn.Module)
    is_own_call = getattr(call, "__func__", None) is kind._call_impl
    if is_own_call and type(call.__self__).__getstate__ is not kind.__getstate__:
        wrapper = functools.update_wrapper(_OwnCall(wrapper), compiled)
    vars(wrapper).update(vars(compiled), _torchdynamo_wrapper_id=id(wrapper))
    return wrapper


class _OwnCall(functools.partial[Any]):
    """A module with its own `__getstate__` keeps this, and its copy would call the original."""

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((None,), 0)


def replace_call(module: torch.nn.Module, wrap: Wrap) -> None:
    """As `Module.compile` does."""
    module._compiled_call_impl = wrap(module._call_impl)


def own_call(model: Any) -> Any:
    """What `Module.compile` has made, if anything."""
    return getattr(model, "__dict__", {}).get("_compiled_call_impl")


def called_module(model: Any) -> torch.nn.Module | None:
    """The module that `model` is, or whose call it is, hooks included."""
    owner = model.__self__ if inspect.ismethod(model) else model
    if not isinstance(owner, torch.nn.Module):
        return None
    is_call = owner is model or model.__func__ in (type(owner).__call__, type(owner)._call_impl)
    return owner if is_call else None


@never_compiled_alone
def unguarded(module: torch.nn.Module) -> tuple[object, ...]:
    """What torch sees on each call of a compiled module, and no guard does once it is inlined."""
    return (
        type(module).forward,
        *module._backward_pre_hooks,
        *module._backward_hooks,
        *module._forward_pre_hooks,
        *module._forward_hooks,
        *torch.nn.modules.module._global_forward_pre_hooks,
        *torch.nn.modules.module._global_forward_hooks,
    )


def may_inline_hooks(module: torch.nn.Module) -> bool:
    """Backward hooks need Python, and a lazy module would draw its weights while Dynamo traces."""
    is_lazy = hasattr(module, "_initialize_hook")
    return not (is_lazy or module._backward_hooks or module._backward_pre_hooks)


def may_inline(model: Any, options: dict[str, Any]) -> bool:
    """False if a setting names the model's arguments."""
    settings = torch.compiler.config
    if options.get("shapes_spec") or settings.dynamic_sources or settings.unbacked_sources:
        return False
    return not isinstance(called_module(model), CompiledModule)  # Dynamo would skip its hooks


def is_layer_of_torch(module: torch.nn.Module) -> bool:
    """torch's wrapper traces such a one with its hooks. `Module.compile` skips its `forward`."""
    return inspect.ismethod(module.forward) and bool(trace_rules.check(module.forward))
