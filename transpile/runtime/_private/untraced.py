"""Marks a function for Dynamo. It imports nothing of ours, since torch's import may lead here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])


def never_traced(function: _F) -> _F:
    """As under `torch.compiler.disable`, which would load Dynamo and add a frame."""
    vars(function)["_torchdynamo_disable"] = True
    with contextlib.suppress(ImportError, AttributeError, TypeError):  # an unsupported torch
        from torch._C._dynamo import eval_frame

        skip = eval_frame._FrameAction.SKIP
        strategy = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function
