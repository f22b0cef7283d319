"""Traces the model's Python code with `sys.settrace` while non-strict export runs it."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from transpile.live._dynamo.conversion_watch import BREAKS
from transpile.live.breaks import Place
from transpile.live.export.identities import Identities
from transpile.live.files import is_internal
from transpile.runtime._private import exports, frames
from transpile.runtime._refusal import ExportRefusal

# The parts of torch that call a model's code. The others call libraries of their own, as sympy.
_CALL_THE_MODEL = (
    *("torch.amp.", "torch.autograd.", "torch.distributions.", "torch.nn."),
    *("torch._functorch.eager_transforms", "torch._functorch.vmap"),
    *("torch.utils._contextlib", "torch.utils.checkpoint"),
)
_WRAPS = ("torch._compile", "torch._dynamo.eval_frame")
_SEEDS = ("manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all")
_OF_EXPORT = (*exports.NEEDS_DATA, *BREAKS, ExportRefusal)


@contextlib.contextmanager
def hooked(model: torch.nn.Module, before: Any, after: Any) -> Iterator[None]:
    """Puts a forward pre-hook and a forward hook, both with keywords, around a call of `model`."""
    call = type(model).__call__

    def around(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is not model:
            return call(module, *args, **kwargs)
        before(module, args, kwargs)
        result = call(module, *args, **kwargs)
        after(module, args, kwargs, result)
        return result

    with contextlib.ExitStack() as stack:
        if is_internal(getattr(getattr(call, "__code__", None), "co_filename", __file__)):
            stack.enter_context(
                model.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            stack.enter_context(model.register_forward_hook(after, with_kwargs=True))
        else:  # a `__call__` of the model's own runs outside its hooks
            stack.enter_context(mock.patch.object(type(model), "__call__", around))
        yield


class LineTracer:
    def __init__(
        self,
        on_function: Callable[[types.FrameType], None],
        on_step: Callable[[Place], None] | None,
    ) -> None:
        """`on_function` hears of each before its first run, and `on_step` of a line after it."""
        self._on_function, self._on_step = on_function, on_step
        self._verdicts: dict[int, tuple[bool, types.CodeType]] = {}  # equal code may differ in file
        self._raised: list[tuple[Exception, types.FrameType]] = []
        self._last: Place | None = None
        self.seedings: list[Place] = []
        """Where the model has seeded one of torch's generators."""
        self._identities = Identities()
        self._outer: Any = None

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        self._outer = sys.gettrace()
        try:
            yield
        except Exception:
            if self._identities.found:  # The error may come from the wrong answer.
                raise self._identities.found from None
            raise
        finally:
            self.stop()

    def start(self) -> None:
        sys.settrace(self._enter)

    def stop(self) -> None:
        sys.settrace(self._outer)

    def unnoticed(self) -> Exception | None:
        """An error of export's that an `except` of the model took, or that no symbol can raise."""
        for error, frame in self._raised:
            if error.__traceback__ and error.__traceback__.tb_frame is frame:
                return error
        return self._identities.found

    @frames.never_compiled
    def _enter(self, frame: types.FrameType, event: str, _: object) -> Any:
        verdict = self._verdicts.get(id(frame.f_code))
        if not (verdict[0] if verdict else self._meet(frame)):
            frame.f_trace_lines = False
            return self._pass_result if self._identities.watches(frame.f_back) else None
        frame.f_trace_lines = self._on_step is not None or self._identities.watches(frame)
        return self._step(frame, event, None)

    @frames.never_compiled
    def _pass_result(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "return" and frame.f_back:
            self._identities.check_result(frame.f_back, argument)
        return self._pass_result

    def _note_seeding(self, frame: types.FrameType | None) -> None:
        """Only wrappers may lie between: torch itself seeds in `fork_rng`, and puts that back."""
        while frame and (_is_seeding(frame) or frame.f_globals.get("__name__") in _WRAPS):
            frame = frame.f_back
        if frame and self.is_of_model(frame):
            self.seedings.append((frame.f_code.co_filename, frame.f_lineno))

    def _meet(self, frame: types.FrameType) -> bool:
        if _is_seeding(frame):
            self._note_seeding(frame)
            return False
        is_own = not is_internal(frame.f_code.co_filename) and _is_called_by_model(frame)
        if is_own is not None:
            self._verdicts[id(frame.f_code)] = is_own, frame.f_code
        if is_own:
            self._on_function(frame)
            self._identities.meet(frame.f_code)
        return bool(is_own)

    def is_of_model(self, frame: types.FrameType) -> bool:
        return self._verdicts.get(id(frame.f_code), (False,))[0]

    @frames.never_compiled
    def _step(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and _is_of_export(argument[1], frame.f_code):
            self._raised.append((argument[1], frame))
        self._identities.check_variables(frame)
        self._pass_result(frame, event, argument)
        if self._on_step:
            if self._last:
                self._on_step(self._last)
            running = frame.f_back if event == "return" else frame
            while running and not self.is_of_model(running):
                running = running.f_back
            self._last = running and (running.f_code.co_filename, running.f_lineno)
        return self._step


def _is_of_export(error: BaseException, code: types.CodeType) -> bool:
    """Code that names `TypeError` may be prepared for symbols, as around a cache."""
    if isinstance(error, TypeError):
        return "TypeError" not in code.co_names and exports.names_symbol(error)
    return isinstance(error, _OF_EXPORT) or exports.lacks_memory(error)


def _is_seeding(frame: types.FrameType) -> bool:
    is_of_torch = str(frame.f_globals.get("__name__")).startswith("torch.")
    return is_of_torch and frame.f_code.co_name in _SEEDS


def _is_called_by_model(frame: types.FrameType | None) -> bool | None:
    """None during an import, after which the same code may still be."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("importlib", "_frozen_importlib")):
            return None
        if module == __name__ and frame.f_code.co_name == "around":
            return True
        if module.startswith(("sympy.", "torch.")):
            return module.startswith(_CALL_THE_MODEL)
        frame = frame.f_back
    return False
