"""Follows a function's callers through its package, to see whether compiled code can reach it.

The search starts only from functions that have a repair, and goes by text before it parses.
"""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from transpile.analysis.mentions import UNKNOWN, Definition, Mentions, Role
from transpile.codemod.sources import Sources, as_word
from transpile.codemod.trees import tree_of

# Syntax trees are large.
_MODULES_HELD = 8
# A common name leads everywhere, and its search is given up.
_MOST_HELPERS = 24
_MOST_MODULES = 40
_NEWLINE = re.compile(rb"\r\n?|\n")


class Callers:
    def __init__(self, package: Path, sources: Sequence[Sources]) -> None:
        """`sources` have the files of the package, and any others that may use it."""
        self._package, self._sources = package, sources
        self._contents = ChainMap(*(part.contents for part in sources))
        self._mentions = lru_cache(_MODULES_HELD)(self._read)
        self._traced: dict[Definition, bool] = {}

    def hosts_of(self, file: Path, name: str) -> list[str]:
        """If every chain of callers ends in code that is never compiled, those ends. Else none."""
        try:
            hosts = self._search(file, name)
            return [] if any(map(self._is_traced, hosts)) else sorted(map(str, hosts))
        except RecursionError:
            return []

    def _search(self, file: Path, name: str) -> set[Definition]:
        homes = dict.fromkeys(self._mentions(file).definitions(name), file)
        if any(helper.role is not Role.HELPER for helper in homes):
            return set()
        pending, hosts = list(homes), set[Definition]()
        for helper in pending:
            is_called = False
            for home, caller in self._callers(helper, homes[helper]):
                is_inside = self._package in home.parents
                if caller.role is Role.HOST:
                    # One script's loop says nothing of what the package's other users do.
                    is_called |= is_inside
                    hosts.update([caller] * is_inside)
                elif caller.role is not Role.HELPER or not is_inside:
                    return set()
                elif caller != helper:
                    is_called = True
                    pending += [caller] * (caller not in homes)
                    homes.setdefault(caller, home)
            # With no caller, it is there for the package's users.
            if not is_called or len(pending) > _MOST_HELPERS:
                return set()
        return hosts

    def _callers(self, callee: Definition, home: Path) -> Iterator[tuple[Path, Definition]]:
        """Its own module comes first, since that settles most searches."""
        if not callee.name.isascii():  # Its bytes depend on each file's encoding.
            yield home, UNKNOWN
        yield from ((home, caller) for caller in self._callers_in(home, callee))
        others = [file for file in self._holding(callee) if file != home]
        if len(others) > _MOST_MODULES:
            yield home, UNKNOWN
        for file in others:
            yield from ((file, caller) for caller in self._callers_in(file, callee))

    def _callers_in(self, file: Path, callee: Definition) -> Iterator[Definition]:
        if file.suffix != ".py" or self._is_starred(file, callee):
            yield UNKNOWN
            return
        word, lines = as_word(callee.name), _NEWLINE.split(self._contents[file])
        numbers = [number for number, line in enumerate(lines, 1) if word.search(line)]
        yield from self._mentions(file).callers(callee, numbers)

    def _holding(self, callee: Definition) -> list[Path]:
        return [file for part in self._sources for file in part.holding(callee.name)]

    def _is_starred(self, file: Path, callee: Definition) -> bool:
        """Whether a package exports it from there with `import *`."""
        star = re.compile(rb"\b%b\s+import\s*\*" % re.escape(file.stem.encode(errors="replace")))
        packages = (self._contents.get(up / "__init__.py", b"") for up in file.parents)
        return any(map(star.search, packages)) and self._mentions(file).star_gives(callee)

    def _is_traced(self, host: Definition) -> bool:
        """A host is known by its looks, and a model that calls it knows better."""
        if host not in self._traced:
            is_named = host.name.isascii() and not host.name.endswith("__")
            files = self._holding(host) if is_named else []
            near = files if len(files) <= _MOST_MODULES else []
            callers = (caller for file in near for caller in self._callers_in(file, host))
            is_passed = any(host.name in part.compiled for part in self._sources)
            self._traced[host] = is_passed or any(each.role is Role.TRACED for each in callers)
        return self._traced[host]

    def _read(self, file: Path) -> Mentions:
        return Mentions(tree_of(file, self._contents[file]), file.name == "__init__.py")
