"""Keeps Dynamo from starting on a function, without importing Dynamo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])
_frames = torch._C._dynamo.eval_frame


def never_compiled(function: _F) -> _F:
    """Nor is anything that it calls."""
    return _skipped(function, _frames._FrameAction.SKIP)


def only_inlined(function: _F) -> _F:
    """Dynamo traces it as part of a caller, but gives it no graph of its own."""
    return _skipped(function, _frames._FrameAction.DEFAULT)


def _skipped(function: _F, callees: Any) -> _F:
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, callees)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function
