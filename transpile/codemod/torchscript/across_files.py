"""Reachability across files, from the code that TorchScript or Triton compiles.

The engine sees one module at a time, so it cannot know that another one scripts its code.
"""

from __future__ import annotations

import ast
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from transpile.analysis.python.text import parse
from transpile.analysis.torchscript.compiled_code import Reference, ScriptGraph, may_script
from transpile.codemod.files.discovery import Tree
from transpile.codemod.files.source_io import contents_of, decode, is_notebook
from transpile.codemod.torchscript.module_locator import ModuleLocator
from transpile.codemod.torchscript.scriptable import Scriptable, in_supporting_packages
from transpile.findings import RewriteError

# A package that re-exports from a module without source would yield ever longer names.
_LONGEST_NAME = 4
# Syntax trees are large, and most files are visited once.
_GRAPHS_HELD = 16
# Code outside the paths matters only if it leads back, and may lead through a whole framework.
_FARTHEST = 1


def scripted_across(
    tree: Tree, is_file: Callable[[Path], bool] = os.path.isfile
) -> dict[Path, frozenset[str]]:
    """For each file of `tree`, the names that any file scripts or that `keep` lists.

    Both come with all that they call. In a package that supports TorchScript, so do the names
    that could be scripted. The result is cached, so any file outside `tree` must be found through
    `is_file`.
    """
    keep = {_real(path): settings.kept(path) for path, settings in tree.files.items()}
    everything = {*keep, *map(_real, [*tree.excluded, *tree.importers])}
    is_asked = any(keep.values()) or any(each.scriptable for each in tree.files.values())
    if len(everything) == 1 and not is_asked:
        return dict.fromkeys(tree.files, frozenset())

    modules = ModuleLocator(everything, is_file)
    search = _Search(modules, everything)
    for file in sorted(everything):
        if keep.get(file) or may_script(_text(file)):
            search.start_at(file, keep.get(file, ()))
    search.finish()

    supporting = in_supporting_packages(everything, search.hinted)
    scriptable = Scriptable(modules, _tree)
    for path, settings in tree.files.items():
        file = _real(path)
        is_supported = file in supporting if settings.scriptable is None else settings.scriptable
        if is_supported and "torch" in _text(file):
            search.scripted[file].update(scriptable.names_in(file))
    return {path: frozenset(search.scripted[_real(path)]) for path in tree.files}


def scriptable_in(source: bytes | str, path: Path) -> frozenset[str]:
    """What `scriptable = true` keeps in `source`, which stands in for the file at `path`."""
    file = _real(path)
    scriptable = Scriptable(
        ModuleLocator([file]), lambda f: _tree(f, source if f == file else None)
    )
    return frozenset(scriptable.names_in(file))


def is_hinted(file: Path) -> bool:
    """Whether it holds code that is written so that someone else can script it."""
    return bool(_graph(file).hinted())


class _Search:
    """Spreads names from file to file, each marked as `certain` or as only hinted at."""

    def __init__(self, locator: ModuleLocator, given: Collection[Path]) -> None:
        self.scripted: dict[Path, set[str]] = defaultdict(set)
        self.hinted: set[Path] = set()
        """The files with code that is written so that someone else can script it."""
        self._locator, self._given = locator, given
        self._graph = lru_cache(_GRAPHS_HELD)(_graph)
        self._pending: dict[tuple[Path, bool, int], set[str]] = defaultdict(set)
        self._seen: set[tuple[Path, str, bool, int]] = set()

    def start_at(self, file: Path, keep: tuple[str, ...]) -> None:
        graph = self._graph(file)
        kept = {name for name in graph.definitions if any(fnmatchcase(name, k) for k in keep)}
        self._spread(file, graph.compiled() | set(map(Reference, kept)), certain=True)
        if hinted := graph.hinted():
            self.hinted.add(file)
            self._spread(file, hinted, certain=False)

    def finish(self) -> None:
        while self._pending:
            # Oldest first, so that names pile up and one parse serves many.
            file, certain, away = next(iter(self._pending))
            names = self._pending.pop((file, certain, away))
            # `import *` sends a name to many modules, and few of them are worth parsing.
            text = _text(file)
            if "import *" in text or any(_may_bind(text, n.partition(".")[0]) for n in names):
                self._spread(file, set(map(Reference, names)), certain=certain, away=away)

    def _spread(self, file: Path, start: set[Reference], *, certain: bool, away: int = 0) -> None:
        """`away` counts the modules outside the given paths that led here."""
        reach = self._graph(file).reach(start)
        self.scripted[file] |= reach.defined
        for reference in reach.imported:
            # A framework's base class leads to most of the framework: too much for a mere hint.
            member = ".forward" if reference.inherited and not certain else ""
            for found, name in self._locator.locate(reference.name + member, file):
                home = _real(found)
                steps = 0 if home in self._given else away + (home.name != "__init__.py")
                is_near = name.count(".") < _LONGEST_NAME and steps <= _FARTHEST
                if is_near and (home, name, certain, steps) not in self._seen:
                    self._seen.add((home, name, certain, steps))
                    self._pending[home, certain, steps].add(name)


def _may_bind(text: str, name: str) -> bool:
    """A name that is being bound has no dot before it, and no quote or word but `in` after it."""
    pattern = rf"""{re.escape(name)}(?<![\w.]{re.escape(name)})(?![\w"']|[ \t]+(?!in\b)\w)"""
    return re.search(pattern, text) is not None


def _graph(file: Path) -> ScriptGraph:
    return ScriptGraph(_tree(file))


def _tree(file: Path, source: str | bytes | None = None) -> ast.Module:
    """`source` stands in for what the file holds. A faulty file is reported by its job."""
    try:
        if not isinstance(source, str):
            source, _ = decode(file.read_bytes() if source is None else source)
        if is_notebook(file):
            from transpile.codemod.files.cells import Joined
            from transpile.codemod.files.notebook import Notebook

            source = Joined(Notebook(source).sources).source
        return parse(source)
    except (OSError, RewriteError, SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module(body=[], type_ignores=[])


def _text(file: Path) -> str:
    """Good enough to search for names."""
    return (contents_of(file) or b"").decode(errors="replace")


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
