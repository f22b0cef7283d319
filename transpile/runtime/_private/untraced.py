"""Marks a function for Dynamo. It imports nothing of ours, since torch's import may lead here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])


def skipped_by_dynamo(function: _F) -> _F:
    """Dynamo compiles neither its frame nor those that it calls. A trace may still inline it."""
    with contextlib.suppress(ImportError, AttributeError, TypeError):  # an unsupported torch
        from torch._C._dynamo import eval_frame

        skip = eval_frame._FrameAction.SKIP
        strategy = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function
