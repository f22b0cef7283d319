"""Raises the garbage collector's threshold during a rewrite."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Not off altogether, since a large function leaves much garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 600_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """A syntax tree is many objects that stay alive, and each collection scans them in vain."""
    young, *older = gc.get_threshold()
    if not 0 < young < _OBJECTS_BETWEEN_COLLECTIONS:  # Another thread may be in here.
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
