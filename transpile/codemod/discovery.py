"""Turns the paths on the command line into the files to work on."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from transpile.codemod.gitignore import GitIgnore
from transpile.settings import Settings, SettingsFinder

_NEVER_SEARCHED = frozenset(
    {".git", ".hg", ".svn", ".ipynb_checkpoints", "__pycache__", "node_modules", "site-packages"}
)
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


@dataclass
class Tree:
    """What lies under the given paths. Each path is spelt as the user would spell it."""

    files: dict[Path, Settings] = field(default_factory=dict)
    excluded: list[Path] = field(default_factory=list)
    """Never rewritten, but they may still script code in the other files."""
    unreadable: list[tuple[Path, OSError]] = field(default_factory=list)


def discover(paths: Iterable[Path]) -> Tree:
    """Finds each file once, with its settings, in a stable order. Raises SettingsError."""
    search = _Search()
    for path in paths:
        if os.path.isdir(path):
            search.directory(path, GitIgnore.above(_absolute(path)), excluded=False)
        else:
            search.file(path, excluded=False)
    return search.tree


class _Search:
    def __init__(self) -> None:
        self.tree = Tree()
        self._settings = SettingsFinder()
        self._seen: set[str] = set()

    def file(self, path: Path, *, excluded: bool) -> None:
        if excluded or (settings := self._settings.for_path(path)).excludes(path):
            self.tree.excluded.append(path)
        elif (real := os.path.realpath(path)) not in self._seen:
            self._seen.add(real)
            self.tree.files[path] = settings

    def directory(self, path: Path, gitignore: GitIgnore, *, excluded: bool) -> None:
        try:
            with os.scandir(path) as listing:
                # Links come last, so that a file is reported under its own name.
                entries = sorted(listing, key=lambda entry: (entry.is_symlink(), entry.name))
        except OSError as error:
            if not excluded:
                self.tree.unreadable.append((path, error))
            return
        absolute = _absolute(path)
        gitignore = gitignore.entering(absolute)
        for entry in entries:
            child = path / entry.name
            if entry.is_dir(follow_symlinks=False):
                if _is_foreign(child) or gitignore.ignores(absolute / entry.name, directory=True):
                    continue
                skip = excluded or self._settings.for_path(child).excludes(child, directory=True)
                self.directory(child, gitignore, excluded=skip)
            elif (
                child.suffix in (".py", ".ipynb")
                and os.path.isfile(child)
                and not gitignore.ignores(absolute / entry.name, directory=False)
            ):
                self.file(child, excluded=excluded)


def _is_foreign(directory: Path) -> bool:
    return directory.name in _NEVER_SEARCHED or any(
        os.path.exists(directory / marker) for marker in _ENVIRONMENT_MARKERS
    )


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))
