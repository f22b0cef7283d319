"""Sets of callee names, in which `*` stands for any text."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable


class Names:
    """A function goes by its full name, as in `math.*` and `int`, and a method as in `.item`."""

    def __init__(self, globs: Iterable[str]) -> None:
        self.globs = frozenset(globs)
        wild = [fnmatch.translate(glob) for glob in sorted(self.globs) if "*" in glob]
        self._wild = re.compile("|".join(wild) or "(?!)")

    def __contains__(self, name: str) -> bool:
        return name in self.globs or (name != "" and self._wild.match(name) is not None)
