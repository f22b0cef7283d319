"""Static import resolution: finds the file that holds a name, and imports nothing."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path


class ModuleLocator:
    """Stands in for `sys.path`: any directory above the files that is no package may be on it."""

    def __init__(
        self, files: Iterable[Path], is_file: Callable[[Path], bool] = os.path.isfile
    ) -> None:
        self._is_file = is_file
        self._roots: dict[str, set[Path]] = defaultdict(set)
        for path in {step for file in files for step in (file, *file.parents)}:
            if not os.path.exists(path.parent / "__init__.py"):
                self._roots[path.name.removesuffix(".py")].add(path.parent)

    def locate(self, name: str, importer: Path) -> Iterator[tuple[Path, str]]:
        """Each file that may hold the full name `name`, with its qualified name in that file."""
        parts = name.lstrip(".").split(".")
        if level := len(name) - len(name.lstrip(".")):
            roots, shortest = set(importer.parents[level - 1 : level]), 0
        else:  # A script also finds the modules beside it.
            roots, shortest = {importer.parent, *self._roots.get(parts[0], ())}, 1
        for root in roots:
            for split in range(len(parts) - 1, shortest - 1, -1):
                if file := next(filter(self._is_file, _candidates(root, parts[:split])), None):
                    yield file, ".".join(parts[split:])
                    break


def packages_of(files: Iterable[Path]) -> dict[Path, Path | None]:
    """The outermost package around each file."""

    @cache
    def outermost(folder: Path) -> Path | None:
        lineage = reversed([folder, *folder.parents])
        return next((up for up in lineage if os.path.isfile(up / "__init__.py")), None)

    return {file: outermost(file.parent) for file in files}


def _candidates(root: Path, parts: list[str]) -> Iterator[Path]:
    yield root.joinpath(*parts, "__init__.py")
    if parts:
        yield root.joinpath(*parts[:-1], f"{parts[-1]}.py")
