"""File discovery: from the paths on the command line to the files to work on."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from transpile.codemod.files.gitignore import GitIgnore
from transpile.codemod.files.source_io import is_notebook
from transpile.settings import Settings, SettingsError, SettingsFinder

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
    importers: list[Path] = field(default_factory=list)
    """Files outside the paths that import one of them, and so may script it too."""
    unreadable: list[tuple[Path, OSError]] = field(default_factory=list)


def discover(paths: Iterable[Path]) -> Tree:
    """Finds each file once, with its settings, in a stable order. Raises SettingsError."""
    search = _Search()
    for path in paths:
        excluded = search.is_in_excluded_directory(path)
        if os.path.isdir(path):
            search.directory(path, GitIgnore.above(path.resolve()), excluded=excluded)
        else:
            search.file(path, excluded=excluded)
    return search.tree


class _Search:
    def __init__(self) -> None:
        self.tree = Tree()
        self._settings = SettingsFinder()
        self._seen: set[Path] = set()

    def is_in_excluded_directory(self, path: Path) -> bool:
        """Whether a search of the working directory would exclude `path` on its way there.

        The path's own settings cannot tell, if a repository or a pyproject.toml lies between.
        """
        absolute = _absolute(path)
        steps = [absolute, *absolute.parents] if os.path.isdir(path) else list(absolute.parents)
        with suppress(OSError, SettingsError):  # Faulty settings are reported where they apply.
            here = Path.cwd()
            below = steps[: steps.index(here)] if here in steps else []
            return any(map(self._excludes_directory, reversed(below)))
        return False

    def _excludes_directory(self, path: Path) -> bool:
        return self._settings.for_path(path).excludes(path, directory=True)

    def file(self, path: Path, *, excluded: bool) -> None:
        real = Path(os.path.realpath(path))
        if excluded or (settings := self._settings_of(path, real)) is None:
            self.tree.excluded.append(path)
        elif real not in self._seen:
            self._seen.add(real)
            self.tree.files[path] = settings

    def _settings_of(self, path: Path, real: Path) -> Settings | None:
        """None if it is excluded. What protects a file also holds for a link to it."""
        settings = self._settings.for_path(path)
        if settings.excludes(path):
            return None
        if real == _absolute(path):
            return settings
        if self.is_in_excluded_directory(real):
            return None
        own = self._settings.for_path(real)
        kept = ((None, name) for name in own.kept(real))
        return None if own.excludes(real) else replace(settings, keep=(*settings.keep, *kept))

    def directory(self, path: Path, gitignore: GitIgnore, *, excluded: bool) -> None:
        try:
            with os.scandir(path) as listing:
                # Links come last, so that a file is reported under its own name.
                entries = sorted(listing, key=lambda entry: (entry.is_symlink(), entry.name))
        except OSError as error:
            if not excluded:
                self.tree.unreadable.append((path, error))
            return
        real = path.resolve()
        gitignore = gitignore.entering(real)
        for entry in entries:
            child = path / entry.name
            if entry.is_dir(follow_symlinks=False):
                if _is_foreign(child) or gitignore.ignores(real / entry.name, is_directory=True):
                    continue
                skip = excluded or self._excludes_directory(child)
                self.directory(child, gitignore, excluded=skip)
            elif (
                (child.suffix == ".py" or is_notebook(child))
                and os.path.isfile(child)
                and not (entry.is_symlink() and _leads_to_foreign(child))
                and not gitignore.ignores(real / entry.name, is_directory=False)
            ):
                self.file(child, excluded=excluded)


def _is_foreign(directory: Path) -> bool:
    return directory.name in _NEVER_SEARCHED or any(
        os.path.exists(directory / marker) for marker in _ENVIRONMENT_MARKERS
    )


def _leads_to_foreign(link: Path) -> bool:
    shared = Path(os.path.realpath(link.parent), link.name).parents
    return any(_is_foreign(up) for up in Path(os.path.realpath(link)).parents if up not in shared)


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))
