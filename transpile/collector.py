"""Keeps Python's cycle collector out of a rewrite."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A syntax tree is many objects that all stay alive, and the collector would go on scanning
    them, along with the rest of the process. It catches up afterwards."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
