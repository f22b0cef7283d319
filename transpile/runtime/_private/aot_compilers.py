"""Wraps the compilers and the partitioner that a backend hands to AOTAutograd."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

from transpile.runtime._private import patches


def wrapping(
    name: Literal["bw_compiler", "partition_fn"], around: Callable[..., Any]
) -> AbstractContextManager[object]:
    """For the call of a backend. That function becomes `around(the function, *arguments)`."""
    build, thread = patches.AOT_AUTOGRAD.current, threading.get_ident()

    def build_wrapped(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            kwargs[name] = functools.partial(around, kwargs[name])
        return build(*args, **kwargs)

    return patches.AOT_AUTOGRAD.replaced(build_wrapped)
