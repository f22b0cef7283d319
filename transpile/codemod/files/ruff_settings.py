"""Reads a project's ruff settings, to see whether B023 (closures in a loop) is on."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from transpile.settings import SettingsError, read_toml

_CODE = "B023"
# From the least specific to the most. The last one that a file names decides.
_SELECTORS = ("ALL", "B", "B0", "B02", _CODE, "function-uses-loop-variable")
_LONGEST_CHAIN = 8

_Table = dict[str, Any]


class RuffSettings:
    """Faults in these settings are for ruff to report, and count here as no settings."""

    def __init__(self) -> None:
        self._chain = cache(self._find_chain)

    def reports_closures(self, path: Path) -> bool:
        """The rule is among ruff's defaults, but a project with no settings may not use ruff."""
        file = Path(os.path.abspath(path))
        chain = self._chain(file.parent)
        is_on = bool(chain)
        for _, lint in chain:
            is_on &= "select" not in lint
            chosen = _listed(lint, "select", "extend-select")
            ignored = _listed(lint, "ignore", "extend-ignore")
            for selector in _SELECTORS:
                is_on = (is_on or selector in chosen) and selector not in ignored
        return is_on and not any(_is_exempt(file, folder, lint) for folder, lint in chain)

    def _find_chain(self, folder: Path) -> list[tuple[Path, _Table]]:
        """The nearest settings come last, after those that they `extend`."""
        names = ".ruff.toml", "ruff.toml", "pyproject.toml"
        chain = next(filter(None, (_extended(folder / name) for name in names)), [])
        is_top = folder == folder.parent or os.path.exists(folder / ".git")
        return chain if chain or is_top else self._chain(folder.parent)


def _extended(file: Path, depth: int = 0) -> list[tuple[Path, _Table]]:
    table: object = None
    with suppress(SettingsError, AttributeError):
        if os.path.isfile(file) and depth < _LONGEST_CHAIN:
            data = read_toml(file)
            table = data.get("tool", {}).get("ruff") if file.name == "pyproject.toml" else data
    if not isinstance(table, dict):
        return []
    base, lint = table.get("extend"), table.get("lint")
    bases = []
    if isinstance(base, str) and "\0" not in base:
        bases = _extended(file.parent / os.path.expandvars(os.path.expanduser(base)), depth + 1)
    return [*bases, (file.parent, table | (lint if isinstance(lint, dict) else {}))]


def _listed(table: _Table, *keys: str) -> list[object]:
    return [item for key in keys if isinstance(table.get(key), list) for item in table[key]]


def _is_exempt(file: Path, folder: Path, lint: _Table) -> bool:
    names = file.name, Path(os.path.relpath(file, folder)).as_posix()
    for table in map(lint.get, ("per-file-ignores", "extend-per-file-ignores")):
        if not isinstance(table, dict):
            continue
        for pattern in table:
            is_listed = any(code in _SELECTORS for code in _listed(table, pattern))
            globs = _expanded(pattern.removeprefix("!").removeprefix("./").replace("**/", "*"))
            matches = (fnmatchcase(name, glob) for glob in globs for name in names)
            if is_listed and any(matches) != pattern.startswith("!"):
                return True
    return False


def _expanded(glob: str) -> list[str]:
    """`a/*` and `b/*`, for `{a,b}/*`."""
    if not (found := re.fullmatch(r"(.*)\{([^{}]*)\}(.*)", glob)):
        return [glob]
    return [each for word in found[2].split(",") for each in _expanded(found[1] + word + found[3])]
