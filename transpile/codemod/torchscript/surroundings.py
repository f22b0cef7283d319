"""Scans the rest of a package when the paths hold only a part of it, as under pre-commit.

Whether a file is rewritten should not depend on which other files were changed with it.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from transpile.codemod.files.discovery import Tree
from transpile.codemod.files.source_io import contents_of
from transpile.codemod.torchscript.module_locator import packages_of


def with_surroundings(tree: Tree, paths: Iterable[Path]) -> Tree:
    """Adds the files that may script the given ones, and says which packages support scripting."""
    given = {Path(os.path.realpath(path)) for path in paths}
    parts: dict[Path, list[Path]] = defaultdict(list)
    real = {file: Path(os.path.realpath(file)) for file in tree.files}
    packages = packages_of(real.values())
    partial = {p for p in set(packages.values()) if p and given.isdisjoint([p, *p.parents])}
    for file in tree.files:
        if (package := packages[real[file]]) in partial:
            parts[package].append(file)
    files, importers = dict(tree.files), list[Path]()
    for package, part in parts.items():
        is_supporting, scripting = _survey(package, part)
        importers += scripting
        for file in part:
            if is_supporting and files[file].scriptable is None:
                files[file] = replace(files[file], scriptable=True)
    return replace(tree, files=files, importers=importers)


def _survey(package: Path, part: list[Path]) -> tuple[bool, list[Path]]:
    """Goes by text first, since to parse a whole package would take far longer than the run."""
    from transpile.analysis.torchscript.compiled_code import LEAST_SIGNS, may_compile, may_hint
    from transpile.codemod.torchscript.across_files import is_hinted
    from transpile.codemod.torchscript.scriptable import hints_needed

    names = {file.resolve().parent.name if file.stem == "__init__" else file.stem for file in part}
    words = "|".join(map(re.escape, sorted(names)))
    mention = re.compile(rf"^[ \t]*(?:(?:from|import)\b[^#\n]*)?\b(?:{words})\b", re.MULTILINE)
    words_of_scripting = [word.encode() for word in LEAST_SIGNS]
    modules, hinting, scripting = sorted(package.rglob("*.py")), [], []
    for file in modules:
        contents = contents_of(file) or b""
        if any(word in contents for word in words_of_scripting):
            text = contents.decode(errors="replace")
            hinting += [file] * may_hint(text)
            scripting += [file] * bool(may_compile(text) and mention.search(text))
    needed = hints_needed(len(modules))
    for index, file in enumerate(hinting):
        if needed <= 0 or len(hinting) - index < needed:
            break
        needed -= is_hinted(file)
    return needed <= 0, scripting
