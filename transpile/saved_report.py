"""Reads the JSON that `explain` saves. People commit these files, so old ones must go on opening.

A later release may add fields, kinds and statuses under the same version. It raises the version
only where an older reader would misunderstand the file.
"""

from __future__ import annotations

import importlib.util
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from transpile.errors import UsageError
from transpile.observations import BreakKind, Observation

FORMAT = "transpile-explain"
VERSION = 1

_T = TypeVar("_T")
_NOUNS = {
    str: "text",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


@dataclass(frozen=True)
class SavedBreak:
    """A break as the file holds it."""

    file: str
    """With forward slashes. Relative to the project, or to the place where it is installed."""
    installed: bool
    function: str
    source: str
    """The text of the line when it broke, stripped."""
    status: str
    observation: Observation
    repair: str | None = None
    """Older reports lack it."""


class SavedCompilations(NamedTuple):
    """Those of one model, "before" or "after" repair."""

    model: str
    side: str
    total: int
    limits_hit: int
    """How many frames hit the recompile limit."""


class SavedReport(NamedTuple):
    root: str
    breaks: list[SavedBreak]
    """Those of all models."""
    compilations: list[SavedCompilations]
    """Older reports have none."""


def breaks_by_file(report: Path) -> dict[Path, list[SavedBreak]]:
    """Those that broke on every call, by resolved path. A file may have changed or gone since."""
    saved_root, breaks, _ = read_report(report)
    breaks = [b for b in breaks if b.status != "vanished" and not b.file.startswith("<")]
    root = _root(report, saved_root, [b.file for b in breaks if not b.installed])
    by_file = defaultdict(list)
    for one in breaks:
        path = (one.installed and _installed(one.file)) or root / one.file
        by_file[Path(os.path.realpath(path))].append(one)
    return by_file


def project_of(directory: Path) -> Path | None:
    """The nearest directory from `directory` upwards that holds `.git` or pyproject.toml."""
    for folder in (directory, *directory.parents):
        if os.path.exists(folder / ".git") or os.path.exists(folder / "pyproject.toml"):
            return folder
    return None


def _root(report: Path, saved_root: str, files: Sequence[str]) -> Path:
    """The checkout that the user is in comes first: the report may have come from another."""
    here, beside = Path.cwd(), Path(os.path.abspath(report)).parent
    candidates = [project_of(here) or here, here, beside / saved_root, project_of(beside) or beside]
    return max(candidates, key=lambda root: sum(os.path.isfile(root / file) for file in files))


def _installed(file: str) -> Path | None:
    """Finds the file without importing its package."""
    top, *rest = PurePosixPath(file).parts
    name = top.removesuffix(".py")
    try:
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if not rest:
        return Path(spec.origin) if spec.origin else None
    paths = (Path(folder, *rest) for folder in spec.submodule_search_locations or ())
    return next((path for path in paths if path.is_file()), None)


def read_report(report: Path) -> SavedReport:
    """Raises UsageError for a report that is unreadable, damaged or too new."""
    try:
        data = json.loads(report.read_bytes())
    except OSError as error:
        raise UsageError(f"{report}: cannot read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{report}: not valid JSON: {error}") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise UsageError(f"{report}: not a report from `transpile explain --json`")
    try:
        version = _field(data, "", "version", int)
        if version > VERSION:
            raise UsageError(
                f"{report}: its format is version {version}, and this transpile reads up to"
                f" version {VERSION}; upgrade transpile"
            )
        if version < 1:
            raise ValueError("version must be at least 1")
        saved = SavedReport(_path(data, "", "root"), [], [])
        for m, model in enumerate(_field(data, "", "models", list)):
            for b, entry in enumerate(_field(model, f"models[{m}].", "breaks", list)):
                saved.breaks.append(_break(entry, f"models[{m}].breaks[{b}]."))
            for side in ("before", "after") if "compilations" in model else ():
                saved.compilations.append(_compilations(model, f"models[{m}].", side))
        return saved
    except ValueError as error:
        raise UsageError(f"{report}: damaged: {error}") from error


def _break(entry: object, where: str) -> SavedBreak:
    line, tensors = _field(entry, where, "line", int), _field(entry, where, "tensors", list)
    if line < 1:
        raise ValueError(f"{where}line must be at least 1")
    if not all(isinstance(name, str) for name in tensors):
        raise ValueError(f"{where}tensors must be a list of names")
    kinds = {kind.value: kind for kind in BreakKind}
    kind = kinds.get(_field(entry, where, "kind", str), BreakKind.OTHER)
    assert isinstance(entry, dict)
    return SavedBreak(
        file=_path(entry, where, "file"),
        installed=_field(entry, where, "installed", bool),
        function=_field(entry, where, "function", str),
        source=_field(entry, where, "source", str),
        status=_field(entry, where, "status", str),
        observation=Observation(line, kind, frozenset(tensors)),
        repair=None if entry.get("repair") is None else _field(entry, where, "repair", str),
    )


def _compilations(model: object, where: str, side: str) -> SavedCompilations:
    name, sides = _field(model, where, "name", str), _field(model, where, "compilations", dict)
    entry = _field(sides, where := f"{where}compilations.", side, dict)
    frames = _field(entry, where := f"{where}{side}.", "recompiled", list)
    if not all(isinstance(frame, dict) for frame in frames):
        raise ValueError(f"{where}recompiled must be a list of objects")
    limits = sum(frame.get("limit") is not None for frame in frames)
    return SavedCompilations(name, side, _field(entry, where, "count", int), limits)


def _path(entry: object, where: str, name: str) -> str:
    path = _field(entry, where, name, str)
    if "\0" in path or not path or (name == "file" and not PurePosixPath(path).parts):
        raise ValueError(f"{where}{name} must be a path")
    return path


def _field(entry: object, where: str, name: str, kind: type[_T]) -> _T:
    if not isinstance(entry, dict):
        raise ValueError(f"{where.rstrip('.')} must be an object")
    if name not in entry:
        raise ValueError(f"{where}{name} is missing")
    value: Any = entry[name]
    if type(value) is not kind:  # A bool is no line number.
        raise ValueError(f"{where}{name} must be {_NOUNS[kind]}")
    return value
