"""Caches the search for scripted code, until any file that it could have read changes."""

from __future__ import annotations

import hashlib
import os
import pickle
from collections.abc import Iterable
from pathlib import Path

from transpile.cache import Entry
from transpile.codemod.files.discovery import Tree
from transpile.codemod.files.source_io import contents_of

_Scripted = dict[Path, frozenset[str]]
_Identities = dict[Path, tuple[str, bytes | None] | None]


def scripted_in(tree: Tree, paths: Iterable[Path], *, use_cache: bool = True) -> _Scripted:
    """`scripted_across(tree)`, for the tree under `paths`."""
    if not use_cache:
        return _search(tree)[1]
    key = _state(tree)
    entry = Entry("codemod", sorted(map(os.path.abspath, paths)), key)
    if payload := entry.load():
        saved: tuple[_Identities, _Scripted] = pickle.loads(payload)
        if _identities(saved[0]) == saved[0]:
            return saved[1]
    probed, scripted = _search(tree)
    if _state(tree) == key and _identities(probed) == probed:  # Or something was edited meanwhile.
        entry.store(pickle.dumps((probed, scripted)))
    return scripted


def _search(tree: Tree) -> tuple[_Identities, _Scripted]:
    """Also returns what lay at each path where an import was looked for."""
    from transpile.codemod.torchscript.across_files import scripted_across

    probed: _Identities = {}

    def is_file(path: Path) -> bool:
        if path not in probed:
            probed.update(_identities([path]))
        return probed[path] is not None

    return probed, scripted_across(tree, is_file)


def _state(tree: Tree) -> list[object]:
    """The files, what `keep` says of them, and which directories above them are packages."""
    identities = _identities([*tree.files, *tree.excluded, *tree.importers])
    folders = {Path(os.path.dirname(real)) for real, _ in filter(None, identities.values())}
    above = {up for folder in folders for up in (folder, *folder.parents)}
    packages = sorted(str(up) for up in above if os.path.isfile(up / "__init__.py"))
    kept = [(settings.kept(path), settings.scriptable) for path, settings in tree.files.items()]
    return [identities, kept, packages]


def _identities(paths: Iterable[Path]) -> _Identities:
    def identity(file: Path) -> tuple[str, bytes | None]:
        data = contents_of(file)
        return os.path.realpath(file), None if data is None else hashlib.sha256(data).digest()

    return {path: identity(path) if os.path.isfile(path) else None for path in paths}
