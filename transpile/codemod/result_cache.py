"""What `check` and `fix` remember between runs. Keys hold a file's bytes, never its date.

Pickle is safe here: an entry is its user's alone, and only the code that wrote it has its key.
"""

from __future__ import annotations

import hashlib
import os
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from transpile.cache import Entry
from transpile.codemod.files.discovery import Tree
from transpile.codemod.job import Job, Outcome
from transpile.codemod.torchscript.module_locator import ModuleLocator

_SECTION = "codemod"


def recall(job: Job) -> Outcome | None:
    """What `job` gave for the bytes that its file has now. Without a `line_length` it is asking
    only whether the file would change, and `new` is then no real text."""
    old = _contents_of(job.path)
    if old is None or not (payload := _entry(job, old).load()):
        return None
    outcome, new, line_length = pickle.loads(payload)
    if new is not None and job.line_length not in (None, line_length):
        return None
    recalled: Outcome = replace(outcome, path=job.path, old=old, new=old if new is None else new)
    return recalled


def remember(job: Job, outcome: Outcome) -> None:
    if outcome.failure:  # It may have a passing cause, such as a lack of memory.
        return
    new = None if not outcome.changed else outcome.new if job.line_length else b""
    payload = pickle.dumps((replace(outcome, old=b"", new=b""), new, job.line_length))
    _entry(job, outcome.old).store(payload)


def _entry(job: Job, contents: bytes) -> Entry:
    """The width is left out, so that `fix` can skip the files in which `check` found nothing."""
    path = Path(os.path.abspath(job.path))
    options = replace(job, path=path, line_length=None)
    return Entry(_SECTION, path, (options, hashlib.sha256(contents).digest()))


def scripted_in(tree: Tree, paths: Iterable[Path]) -> dict[Path, frozenset[str]]:
    """`scripted_across(tree)`, for the tree under `paths`. It holds until any of its files changes,
    or anything outside it that an import led to."""
    slot, key = sorted(map(os.path.abspath, paths)), _state(tree)
    entry = Entry(_SECTION, slot, key)
    if payload := entry.load():
        saved: tuple[_Trail, dict[Path, frozenset[str]]] = pickle.loads(payload)
        if saved[0].still_holds():
            return saved[1]

    from transpile.codemod.torchscript.across_files import scripted_across

    trail = _Trail()
    scripted = scripted_across(tree, trail.locator)
    if _state(tree) == key and trail.still_holds():  # Or something was edited meanwhile.
        entry.store(pickle.dumps((trail, scripted)))
    return scripted


def _state(tree: Tree) -> list[object]:
    """The files, what `keep` says of them, and which directories above them are packages."""
    identities = {path: _identity(path) for path in (*tree.files, *tree.excluded, *tree.witnesses)}
    folders = {Path(os.path.dirname(real)) for real, _ in identities.values()}
    above = {up for folder in folders for up in (folder, *folder.parents)}
    packages = sorted(str(up) for up in above if os.path.isfile(up / "__init__.py"))
    kept = [(settings.kept(path), settings.scriptable) for path, settings in tree.files.items()]
    return [identities, kept, packages]


@dataclass
class _Trail:
    """The imports that a search followed, and the files that they led to."""

    files: list[Path] = field(default_factory=list)
    imports: dict[tuple[str, Path], list[tuple[Path, str]]] = field(default_factory=dict)
    reached: dict[Path, object] = field(default_factory=dict)

    def locator(self, files: Iterable[Path]) -> ModuleLocator:
        self.files = list(files)
        return _WatchedLocator(self)

    def still_holds(self) -> bool:
        locator = ModuleLocator(self.files if self.imports else ())
        return all(
            sorted(locator.locate(*asked)) == found for asked, found in self.imports.items()
        ) and all(_identity(path) == identity for path, identity in self.reached.items())


class _WatchedLocator(ModuleLocator):
    def __init__(self, trail: _Trail) -> None:
        super().__init__(trail.files)
        self._trail = trail

    def locate(self, name: str, importer: Path) -> Iterator[tuple[Path, str]]:
        found = self._trail.imports[name, importer] = sorted(super().locate(name, importer))
        for path, _ in found:
            if path not in self._trail.reached:
                self._trail.reached[path] = _identity(path)
        return iter(found)


def _identity(path: Path) -> tuple[str, bytes | None]:
    contents = _contents_of(path)
    return os.path.realpath(path), None if contents is None else hashlib.sha256(contents).digest()


def _contents_of(path: Path) -> bytes | None:
    """A pipe is not read, since it can be read only once."""
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return None
