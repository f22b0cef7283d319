"""Wraps the compilers and the partitioner that a backend hands to AOTAutograd."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

from transpile.runtime._private import patches


def wrapping(
    name: Literal["bw_compiler", "partition_fn"], around: Callable[..., Any]
) -> AbstractContextManager[object]:
    """For the call of a backend. That function becomes `around(the function, *arguments)`."""

    def build_wrapped(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        kwargs[name] = functools.partial(around, kwargs[name])
        return build(*args, **kwargs)

    return patches.AOT_AUTOGRAD.wrapped(build_wrapped)
