"""Applies git's ignore files during a search, with dulwich's implementation of their patterns."""

from __future__ import annotations

import codecs
import io
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from transpile.codemod.files.source_io import contents_of

if TYPE_CHECKING:
    from dulwich.ignore import Pattern


class GitIgnore(NamedTuple):
    """The patterns in force in one directory. Paths are absolute, and pass through no link."""

    layers: tuple[tuple[Path, list[Pattern]], ...] = ()

    @classmethod
    def above(cls, directory: Path) -> GitIgnore:
        """What `directory` inherits from the repository around it or, outside one, the project."""
        lineage = [directory, *directory.parents]
        markers = (up / name for name in (".git", "pyproject.toml") for up in lineage)
        top = next((marker.parent for marker in markers if os.path.exists(marker)), directory)
        inherited = cls().entering(top, ".git/info/exclude")
        for step in reversed(lineage[: lineage.index(top)]):
            inherited = inherited.entering(step.parent)
            if inherited.ignores(step, is_directory=True):
                return cls()  # Whoever names an ignored directory wants it searched.
        return inherited

    def entering(self, directory: Path, file: str = ".gitignore") -> GitIgnore:
        if not (contents := contents_of(directory / file)):
            return self
        from dulwich import ignore, wildmatch

        patterns = []
        for line in ignore.read_ignore_patterns(io.BytesIO(contents.removeprefix(codecs.BOM_UTF8))):
            with suppress(wildmatch.MalformedPattern):  # To git, it matches nothing.
                patterns.append(ignore.Pattern(line))
        return GitIgnore((*self.layers, (directory, patterns)))

    def ignores(self, path: Path, *, is_directory: bool) -> bool:
        """The last pattern that matches decides."""
        for directory, patterns in reversed(self.layers):
            name = os.fsencode(path.relative_to(directory).as_posix())
            for pattern in reversed(patterns):
                if pattern.matches(name, is_directory):
                    return pattern.is_exclude
        return False
