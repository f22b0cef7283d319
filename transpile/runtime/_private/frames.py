"""Python's frames, and which of them Dynamo compiles. Without a suitable torch, none is traced."""

from __future__ import annotations

import dis
import functools
import os
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])
RUNTIME_PACKAGE = __name__.rsplit(".", 2)[0]
"""Another name than `transpile.runtime` in a project's own copy."""
RUNTIME_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_DYNAMO_FOLDER = os.path.join("torch", "_dynamo", "")
_MOST_OPERATIONS_IN_SHORT_ARM = 8
_STOPS_EXCEPTION = {"CHECK_EG_MATCH", "CHECK_EXC_MATCH", "POP_EXCEPT", "RAISE_VARARGS"}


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


Tensor: Any = ()
is_tracing: Callable[[], bool] = _never
is_exporting: Callable[[], bool] = _never
"""True in every thread while one of them exports."""
is_compiler_watching: Callable[[], object] = _never
"""True inside a call to a compiled function, where any new frame may be compiled."""

try:
    import torch
    from torch._C._dynamo import eval_frame as _eval_frame

    _action = _eval_frame._FrameAction
    _SKIP_THIS_FRAME = _eval_frame._FrameExecStrategy(_action.SKIP, _action.DEFAULT)
    _SKIP_ALL_FRAMES = _eval_frame._FrameExecStrategy(_action.SKIP, _action.SKIP)
    _set_strategy = _eval_frame.set_code_exec_strategy
    is_compiler_watching = _eval_frame.get_eval_frame_callback
    Tensor = torch.Tensor
    is_tracing = torch.compiler.is_dynamo_compiling
    is_exporting = torch.compiler.is_exporting
except (ImportError, AttributeError, TypeError) as _error:
    if sys.modules.get("torch"):  # code that makes torch optional must import without it
        warn_unsupported(_error)


def never_compiled_alone(function: _F) -> _F:
    """Dynamo still inlines `function`. Called from outside a graph, it is plain Python."""
    if is_tracing is not _never and isinstance(function, types.FunctionType):
        _set_strategy(function.__code__, _SKIP_THIS_FRAME)
    return function


never_compiled_alone(never_compiled_alone)


def never_compiled(function: _F) -> _F:
    """Dynamo leaves `function` alone, and all that it calls, as in a compiled step's `backward`."""
    _set_strategy(function.__code__, _SKIP_ALL_FRAMES)
    return function


@never_compiled_alone
def prepare_fallback(caller: types.FrameType, *arms: Callable[..., Any]) -> None:
    """An arm that runs outside a graph would be compiled into one of its own. Keeps that rare.

    It is not worth it for a short arm. And if Dynamo gave up on `caller`, as it does when a loop
    breaks, the original arm ran uncompiled too.
    """
    generated = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())
    for arm in arms:
        if isinstance(arm, types.FunctionType) and (
            caller.f_code not in generated or _is_short(arm.__code__)
        ):
            never_compiled_alone(arm)


@functools.lru_cache(maxsize=1024)
@never_compiled_alone
def _is_short(code: types.CodeType) -> bool:
    operations = 0
    for opcode in code.co_code[::2]:
        name = dis.opname[opcode]
        if name == "FOR_ITER":
            return False
        operations += name.startswith(("CALL", "BINARY_", "INPLACE_"))
    return operations <= _MOST_OPERATIONS_IN_SHORT_ARM


def handler_kind(opnames: list[str]) -> str | None:
    """Whether the code that starts with `opnames` is an `except`, a `finally` or a `with`."""
    if opnames[0] != "PUSH_EXC_INFO":
        return None
    if opnames[1] == "WITH_EXCEPT_START":
        return "with"
    body = opnames[1 : opnames.index("RERAISE")]
    return "finally" if _STOPS_EXCEPTION.isdisjoint(body) else "except"


def traced_globals() -> dict[str, Any]:
    """The globals of the entry points that Dynamo inlines."""
    return vars(sys.modules[f"{RUNTIME_PACKAGE}._traced"])


class Place(NamedTuple):
    filename: str
    line: int
    function: str
    globals: dict[str, Any]


@never_compiled_alone
def stack_from(frame: types.FrameType | None) -> Iterator[Place]:
    while frame:
        yield Place(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, frame.f_globals)
        frame = frame.f_back


@never_compiled_alone
def is_compiler_file(filename: str) -> bool:
    return _DYNAMO_FOLDER in filename


@never_compiled_alone
def is_resumed(function_name: str) -> bool:
    """Whether a function is the rest of its caller, after a graph break."""
    return function_name.startswith("torch_dynamo_resume_in")
