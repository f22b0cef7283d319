"""Decides which frames Dynamo compiles. Without a suitable torch, nothing is ever traced."""

from __future__ import annotations

import os
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])
_DYNAMO_FOLDER = os.path.join("torch", "_dynamo", "")


def warn_unsupported(error: Exception) -> None:
    version = getattr(sys.modules.get("torch"), "__version__", "")
    warnings.warn(
        f"transpile does not work with torch {version} ({error}). "
        "Rewritten code runs as the original did, with its graph breaks.",
        RuntimeWarning,
        stacklevel=2,
    )


def _never() -> bool:
    return False


is_tracing: Callable[[], bool] = _never
is_compiler_watching: Callable[[], object] = _never
"""True inside a call to a compiled function, where any new frame may be compiled."""

try:
    import torch
    from torch._C._dynamo import eval_frame as _eval_frame

    _action = _eval_frame._FrameAction
    _SKIP_THIS_FRAME = _eval_frame._FrameExecStrategy(_action.SKIP, _action.DEFAULT)
    _set_strategy = _eval_frame.set_code_exec_strategy
    is_compiler_watching = _eval_frame.get_eval_frame_callback
    is_tracing = torch.compiler.is_dynamo_compiling
except (ImportError, AttributeError, TypeError) as _error:
    if "torch" in sys.modules:  # code that makes torch optional must import without it
        warn_unsupported(_error)


def never_compiled_alone(function: _F) -> _F:
    """Dynamo still inlines `function`. Called from outside a graph, it is plain Python."""
    if is_tracing is not _never and isinstance(function, types.FunctionType):
        _set_strategy(function.__code__, _SKIP_THIS_FRAME)
    return function


never_compiled_alone(never_compiled_alone)


@never_compiled_alone
def compile_like_caller(caller: types.FrameType, *arms: Callable[..., Any]) -> None:
    """Keeps arms out of the compiler if it gave up on their function, as it does on loops."""
    generated = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())
    if caller.f_code not in generated:
        for arm in arms:
            never_compiled_alone(arm)


@never_compiled_alone
def is_compiler_file(filename: str) -> bool:
    return _DYNAMO_FOLDER in filename


@never_compiled_alone
def is_resumed(function_name: str) -> bool:
    """Whether a function is the rest of its caller, after a graph break."""
    return function_name.startswith("torch_dynamo_resume_in")
