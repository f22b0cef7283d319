"""What is installed, without `importlib.metadata` where that can be avoided.

Importing it, and parsing every package's entry points, would be a third of a warm run.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def metadata_directories() -> Iterator[str]:
    """One for each distribution in a directory of `sys.path`. Its name holds the version."""
    for root in sys.path:
        with suppress(OSError):
            for name in sorted(os.listdir(root or ".")):
                if name.lower().endswith((".dist-info", "egg-info")):
                    yield os.path.join(root, name)


def entry_points(group: str) -> list[EntryPoint]:
    """As `importlib.metadata.entry_points`, but quick when there are none."""
    if not _has_other_sources() and not any(_mentions(d, group) for d in metadata_directories()):
        return []
    import importlib.metadata

    return list(importlib.metadata.entry_points(group=group))


def _has_other_sources() -> bool:
    """Whether a zip file or a special finder may hold distributions too."""
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_distributions")]
    return len(finders) > 1 or any(map(os.path.isfile, sys.path))


def _mentions(directory: str, group: str) -> bool:
    try:
        with open(os.path.join(directory, "entry_points.txt"), "rb") as file:
            return f"[{group}]".encode() in file.read()
    except OSError:
        return False
