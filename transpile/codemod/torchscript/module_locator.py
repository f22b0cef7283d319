"""Works out which file an imported name lives in, without importing anything."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path


class ModuleLocator:
    """Stands in for `sys.path`: any directory above the files that is no package may be on it."""

    def __init__(self, files: Iterable[Path]) -> None:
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
                if file := _module_file(root, parts[:split]):
                    yield file, ".".join(parts[split:])
                    break


def _package_of(file: Path) -> Path | None:
    """The outermost package around a file."""
    return next((up for up in reversed(file.parents) if os.path.isfile(up / "__init__.py")), None)


def packages_of(files: Iterable[Path]) -> dict[Path, Path | None]:
    """The same for many files, with one look at each folder."""
    files = list(files)
    in_folder = {file.parent: file for file in files}
    packages = {folder: _package_of(file) for folder, file in in_folder.items()}
    return {file: packages[file.parent] for file in files}


def modules_in(package: Path) -> Iterator[tuple[Path, bytes]]:
    for folder, below, names in os.walk(package):
        below.sort()
        for path in (os.path.join(folder, name) for name in sorted(names) if name.endswith(".py")):
            if os.path.isfile(path):  # A pipe would block.
                try:
                    with open(path, "rb") as stream:
                        yield Path(path), stream.read()
                except OSError:
                    continue


def _module_file(root: Path, parts: list[str]) -> Path | None:
    candidates = [root.joinpath(*parts, "__init__.py")]
    if parts:
        candidates.append(root.joinpath(*parts[:-1], f"{parts[-1]}.py"))
    return next(filter(os.path.isfile, candidates), None)
