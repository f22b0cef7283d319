"""Looks at the rest of a package when the paths hold only a part of it, as under pre-commit.

Whether a file is rewritten should not depend on which other files were changed with it.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from transpile.codemod.discovery import Tree
from transpile.codemod.modules import package_of


def with_surroundings(tree: Tree, paths: Iterable[Path]) -> Tree:
    """Adds the files that may script the given ones, and says which packages support scripting."""
    given = {Path(os.path.realpath(path)) for path in paths}
    parts: dict[Path, list[Path]] = defaultdict(list)
    for file in tree.files:
        real = Path(os.path.realpath(file))
        if (package := package_of(real)) and given.isdisjoint([package, *package.parents]):
            parts[package].append(file)
    files, witnesses = dict(tree.files), list[Path]()
    for package, part in parts.items():
        is_supporting, scripting = _survey(package, part)
        witnesses += scripting
        for file in part:
            if is_supporting and files[file].scriptable is None:
                files[file] = replace(files[file], scriptable=True)
    return replace(tree, files=files, witnesses=witnesses)


def _survey(package: Path, part: list[Path]) -> tuple[bool, list[Path]]:
    """Goes by text first, since to parse a whole package would take far longer than the run."""
    from transpile.analysis.torchscript import may_compile, may_hint
    from transpile.codemod.scriptable import hints_needed
    from transpile.codemod.scripted import is_hinted

    names = {file.resolve().parent.name if file.stem == "__init__" else file.stem for file in part}
    words = "|".join(map(re.escape, sorted(names)))
    mention = re.compile(rf"^[ \t]*(?:(?:from|import)\b[^#\n]*)?\b(?:{words})\b", re.MULTILINE)
    size, hinting, scripting = 0, [], []
    for file, contents in _modules_in(package):
        size += 1
        if b"jit" in contents or b"__constants__" in contents or b"__prepare_" in contents:
            text = contents.decode(errors="replace")
            hinting += [file] * may_hint(text)
            scripting += [file] * bool(may_compile(text) and mention.search(text))
    needed = hints_needed(size)
    for index, file in enumerate(hinting):
        if needed <= 0 or len(hinting) - index < needed:
            break
        needed -= is_hinted(file)
    return needed <= 0, scripting


def _modules_in(package: Path) -> Iterator[tuple[Path, bytes]]:
    for folder, below, names in os.walk(package):
        below.sort()
        for path in (os.path.join(folder, name) for name in sorted(names) if name.endswith(".py")):
            if os.path.isfile(path):  # A pipe would block.
                try:
                    with open(path, "rb") as stream:
                        yield Path(path), stream.read()
                except OSError:
                    continue
