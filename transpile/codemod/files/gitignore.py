"""Applies .gitignore files as git does."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class GitIgnore:
    """The patterns in force in one directory. All paths are absolute."""

    _layers: tuple[tuple[Path, GitIgnoreSpec], ...] = ()

    @classmethod
    def above(cls, directory: Path) -> GitIgnore:
        """The patterns that `directory` inherits from its repository or, outside one, project."""
        lineage = [directory, *directory.parents]
        tops = [
            parent
            for marker in (".git", "pyproject.toml")
            for parent in lineage
            if os.path.exists(parent / marker)
        ]
        if not tops:
            return cls()
        patterns = cls()._with(tops[0], tops[0] / ".git" / "info" / "exclude")
        for index in range(lineage.index(tops[0]), 0, -1):
            patterns = patterns.entering(lineage[index])
            if patterns.ignores(lineage[index - 1], directory=True):
                # Whoever names an ignored directory wants it searched.
                return cls()
        return patterns

    def entering(self, directory: Path) -> GitIgnore:
        """These patterns, and those of `directory` itself."""
        return self._with(directory, directory / ".gitignore")

    def ignores(self, path: Path, *, directory: bool) -> bool:
        for base, spec in reversed(self._layers):
            relative = path.relative_to(base).as_posix() + ("/" if directory else "")
            if (verdict := spec.check_file(relative).include) is not None:
                return verdict
        return False

    def _with(self, base: Path, file: Path) -> GitIgnore:
        try:
            lines = file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
        except OSError:
            return self
        patterns = [line for line in lines if line and not line.startswith("#")]
        return GitIgnore((*self._layers, (base, _compiled(patterns)))) if patterns else self


def _compiled(lines: list[str]) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec  # Slow to import, and named files need none.

    try:
        return GitIgnoreSpec.from_lines(lines)
    except (ValueError, re.error):  # git skips a malformed line, where pathspec rejects them all.
        if len(lines) == 1:
            return _compiled([])
        return sum((_compiled([line]) for line in lines), _compiled([]))
