"""Takes back the repairs in functions that, as the rest of their package shows, nobody compiles."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from transpile.codemod import result_cache
from transpile.codemod.batch import Batch
from transpile.codemod.discovery import Tree
from transpile.codemod.job import Job, Outcome, Uncompiled
from transpile.codemod.modules import modules_in, package_of
from transpile.codemod.sources import Sources

if TYPE_CHECKING:
    from transpile.codemod.callers import Callers


@dataclass
class _Package:
    root: Path
    sources: tuple[Sources, Sources]
    """The files under the paths, and the rest of the package."""

    @cached_property
    def callers(self) -> Callers:
        from transpile.codemod.callers import Callers  # A run that the cache answers needs none.

        return Callers(self.root, self.sources)


class Review:
    """Files may be rewritten by the time that they are read, which changes none of their calls."""

    def __init__(self, tree: Tree, *, use_cache: bool) -> None:
        self._tree, self._use_cache = tree, use_cache
        self._package: _Package | None = None

    def of(self, job: Job, outcome: Outcome) -> Outcome:
        if not outcome.helpers or not (uncompiled := self._uncompiled(job, outcome.helpers)):
            return outcome
        again = Batch([replace(job, uncompiled=uncompiled)], use_cache=self._use_cache, workers=1)
        (reviewed,) = again.outcomes()
        return reviewed

    def _uncompiled(self, job: Job, helpers: tuple[str, ...]) -> Uncompiled:
        file = Path(os.path.realpath(job.path))
        if not (root := package_of(file)) or file not in self._given.contents:
            return ()
        if not (self._package and self._package.root == root):
            rest = {f: data for f, data in modules_in(root) if f not in self._given.contents}
            self._package = _Package(root, (self._given, Sources(rest)))
        package = self._package

        def search() -> Uncompiled:
            found = ((name, package.callers.hosts_of(file, name)) for name in helpers)
            return tuple((name, hosts[0]) for name, hosts in found if hosts)

        if not self._use_cache:
            return search()
        return result_cache.callers_in(
            file, ([part.state for part in package.sources], helpers), search
        )

    @cached_property
    def _given(self) -> Sources:
        paths = map(os.path.realpath, (*self._tree.files, *self._tree.excluded))
        found = ((file, result_cache.contents_of(file)) for file in map(Path, sorted(paths)))
        return Sources({file: data for file, data in found if data is not None})
