"""Replaces `torch.compile` with `transpile.compile`, except for torch's calls and our own.

`Module.compile` and `torch.compiler.compile` look `torch.compile` up, so they follow.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

OptIns = Callable[[], tuple[str, ...] | None]
"""Gives the opt-in rules of the newest patch, or None if no patch is installed."""

_COMPILES_FOR_ITSELF = re.compile(
    r"torch(\.(?!compiler$|nn\.modules\.module$).+)?|(.*[._])?transpile[._]runtime\..+"
)


class _Thread(threading.local):
    depth = 0


_thread = _Thread()
_originals: dict[object, Callable[..., Any]] = {}


@contextlib.contextmanager
def bypassed() -> Iterator[int]:
    """Inside, `torch.compile` is torch's own. Gives the number of such blocks around this one."""
    _thread.depth += 1
    try:
        yield _thread.depth - 1
    finally:
        _thread.depth -= 1


def is_bypassed() -> bool:
    return _thread.depth > 0


def is_internal_call(caller: FrameType) -> bool:
    """As when `torch.cond` compiles its own arms. `torch.load` only passes a pickled call on."""
    is_internal = _COMPILES_FOR_ITSELF.fullmatch(str(caller.f_globals.get("__name__")))
    return bool(is_internal) and "compile" in caller.f_code.co_names


def unchanged(model: Any) -> Any:
    """What `torch.compile` gives inside a trace, also as a decorator with options."""
    return unchanged if model is None else model


def refresh(opt_ins: OptIns) -> None:
    """Patches torch if it is loaded, or restores it if no patch is left."""
    torch: Any = sys.modules.get("torch")
    if (current := getattr(torch, "compile", None)) in _originals:
        if opt_ins() is None:
            torch.compile = _originals.pop(current)
    elif current and opt_ins() is not None:
        torch.compile = _replacement(current, opt_ins)
        _originals[torch.compile] = current


def _replacement(original: Callable[..., Any], opt_ins: OptIns) -> Callable[..., Any]:
    import torch

    from transpile.runtime._private.untraced import skipped_by_dynamo

    @skipped_by_dynamo
    @functools.wraps(original)
    def compile(model: Any = None, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return unchanged(model)
        enable = opt_ins()  # None if a name that was imported meanwhile outlives the patch
        if enable is None or is_bypassed() or is_internal_call(sys._getframe(1)):
            return original(model, **options)
        # The public name, which loads the rewriter only now.
        return importlib.import_module("transpile").compile(model, **{"enable": enable, **options})

    return compile
