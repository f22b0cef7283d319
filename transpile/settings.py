"""Reads `[tool.transpile]` from pyproject.toml."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from keyword import iskeyword
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transpile.errors import UsageError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

    from transpile.rule import Rule

_KEYS = ("enable", "exclude", "ignore", "keep", "line-length", "plain", "scriptable", "vendored-in")
_DEFAULT_LINE_LENGTH = 88
VENDORED_NAME = "_transpile_runtime"
"""A project's own copy of the runtime. The name is how rewritten code is recognised."""


class SettingsError(UsageError):
    """A settings file is unreadable or wrong. The message starts with its path."""


@dataclass(frozen=True)
class Settings:
    """The settings for the files of one directory."""

    origin: Path | None = None
    """The pyproject.toml that they come from. Path patterns are relative to its directory."""
    exclude: GitIgnoreSpec | None = None
    ignore: tuple[str, ...] = ()
    keep: tuple[tuple[GitIgnoreSpec | None, str], ...] = ()
    """Name patterns, each with the files that it is limited to, if any."""
    line_length: int = _DEFAULT_LINE_LENGTH
    plain: bool = False
    enable: tuple[str, ...] = ()
    vendored_in: str | None = None
    scriptable: bool | None = None
    """Whether all that TorchScript could compile is kept. With None, the package's code decides."""

    def excludes(self, path: Path, *, directory: bool = False) -> bool:
        """Whether `exclude` matches `path` or a directory above it, or it is a copied runtime."""
        if VENDORED_NAME in os.path.abspath(path).split(os.sep):
            return True
        if self.exclude is None:
            return False
        return self.exclude.match_file(self._relative(path) + ("/" if directory else ""))

    def kept(self, path: Path) -> tuple[str, ...]:
        """The patterns of the names to leave alone in the file `path`."""
        return tuple(
            name
            for files, name in self.keep
            if files is None or files.match_file(self._relative(path))
        )

    def check_rules(self, rules: Collection[Rule]) -> None:
        """Checks `ignore` and `enable`. A step of its own, because loading the rules is slow."""
        for key, names, allowed, noun in (
            ("ignore", self.ignore, [rule.name for rule in rules], "rule"),
            ("enable", self.enable, [rule.name for rule in rules if rule.cost], "opt-in rule"),
        ):
            for name in names:
                if name not in allowed:
                    raise SettingsError(
                        f"{self.origin}: unknown {noun} {name!r} in tool.transpile.{key}"
                        f"{suggestion(name, allowed)}"
                    )

    def _relative(self, path: Path) -> str:
        return os.path.relpath(path, self.origin.parent if self.origin else None)


class SettingsFinder:
    """Finds the settings for files, and reads each pyproject.toml once."""

    def __init__(self) -> None:
        self._for_directory = cache(self._find)

    def for_path(self, path: Path) -> Settings:
        """The nearest `[tool.transpile]` above `path`, within its repository or environment."""
        return self._for_directory(Path(os.path.abspath(path)).parent)

    def _find(self, directory: Path) -> Settings:
        # An environment often lies inside a project, whose settings are not for its libraries.
        if directory.name in ("site-packages", "dist-packages"):
            return Settings()
        origin = directory / "pyproject.toml"
        tools = _table(read_toml(origin), "tool")
        line_length = _formatter_line_length(directory, tools)
        if "transpile" in tools:
            return _parse(origin, tools["transpile"], line_length or _DEFAULT_LINE_LENGTH)
        is_top = directory == directory.parent or os.path.exists(directory / ".git")
        outer = Settings() if is_top else self._for_directory(directory.parent)
        return replace(outer, line_length=line_length) if line_length else outer


def suggestion(name: str, known: Collection[str]) -> str:
    """The end of a message about the unknown `name`."""
    import difflib

    if close := difflib.get_close_matches(name, known, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; choose from {', '.join(sorted(known))}"


def read_toml(path: Path) -> dict[str, Any]:
    if not os.path.isfile(path):
        return {}
    # Imported late, since a hooked import of an installed library reads no settings file.
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"{path}: cannot read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path}: not UTF-8, which TOML requires") from error
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path}: not valid TOML: {error}") from error
    except (RecursionError, ValueError) as error:
        raise SettingsError(f"{path}: its TOML is past Python's limits") from error


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _formatter_line_length(directory: Path, tools: dict[str, Any]) -> int | None:
    """The line length given to black or ruff. Faults in their settings are theirs to report."""
    for table in (
        _table(tools, "black"),
        read_toml(directory / ".ruff.toml"),
        read_toml(directory / "ruff.toml"),
        _table(tools, "ruff"),
    ):
        value = str(table.get("line-length", table.get("line_length")))
        if value.isdecimal():
            return int(value)
    return None


def _parse(origin: Path, table: object, line_length: int) -> Settings:
    def fault(key: str, expected: str, value: object) -> SettingsError:
        return SettingsError(f"{origin}: tool.transpile{key} must be {expected}, not {value!r}")

    if not isinstance(table, dict):
        raise fault("", "a table", table)
    for key, value in table.items():
        if key not in _KEYS:
            raise SettingsError(
                f"{origin}: unknown key {key!r} in [tool.transpile]{suggestion(key, _KEYS)}"
            )
        if key in ("plain", "scriptable"):
            if not isinstance(value, bool):
                raise fault(f".{key}", "true or false", value)
        elif key == "line-length":
            if type(value) is not int or value < 1:
                raise fault(".line-length", "a positive integer", value)
        elif key == "vendored-in":
            names = value.split(".") if isinstance(value, str) else [""]
            if value != "" and not all(n.isidentifier() and not iskeyword(n) for n in names):
                raise fault(".vendored-in", "a package name, such as 'my_package'", value)
        elif not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise fault(f".{key}", "a list of strings", value)

    keep = []
    for entry in table.get("keep", ()):
        files, _, name = entry.rpartition("::")
        if not name or name.endswith(".py") or set(name) & set("/\\:"):
            raise fault(".keep", "a list of 'name' or 'path::name' patterns", entry)
        keep.append((_path_patterns(origin, "keep", [files] if files else []), name))
    return Settings(
        origin=origin,
        exclude=_path_patterns(origin, "exclude", table.get("exclude", [])),
        ignore=tuple(table.get("ignore", ())),
        keep=tuple(keep),
        line_length=table.get("line-length", line_length),
        plain=table.get("plain", False),
        enable=tuple(table.get("enable", ())),
        vendored_in=table.get("vendored-in"),
        scriptable=table.get("scriptable"),
    )


def _path_patterns(origin: Path, key: str, lines: list[str]) -> GitIgnoreSpec | None:
    if not lines:
        return None
    from pathspec import GitIgnoreSpec  # Most projects, and so most hooked imports, need none.

    try:
        # To git, "./src" matches nothing. Nobody who writes it here means that.
        return GitIgnoreSpec.from_lines(
            line[1:] if line.startswith("./") else line for line in lines
        )
    except (ValueError, re.error) as error:
        raise SettingsError(f"{origin}: tool.transpile.{key}: {error}") from error
