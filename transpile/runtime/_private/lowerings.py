"""Inductor's lowering of `REALIZE`."""

from __future__ import annotations

import functools
from typing import Any

from transpile.runtime._private import patches
from transpile.runtime._private.operators import REALIZE


@functools.cache
def register_realize() -> None:
    def lower(value: Any) -> Any:
        value.realize()
        return value

    patches.LOWERINGS.current[REALIZE] = lower
