"""Copies the runtime into a project that is not to depend on transpile."""

from __future__ import annotations

import importlib.metadata
import re
import tempfile
from collections.abc import Iterator
from keyword import iskeyword
from pathlib import Path

from transpile.settings import VENDORED_NAME
from transpile.terminal import escape

_FOLDER = Path(__file__).parents[1] / "runtime"
_MARK = "# Copied by `transpile vendor`"
# The project's own checkers have other settings, and their findings here would be no use to it.
_UNCHECKED = "# ruff: noqa\n# fmt: off\n# mypy: ignore-errors\n"
_OWN_IMPORT = re.compile(r"(?m)^( *from )transpile\.runtime\.?([\w.]*)(?= import (\([^)]*|.*))")


class VendorError(Exception):
    """The copy cannot be made. Nothing has changed."""


def vendor(directory: Path) -> str:
    """Puts the copy into `directory`, in place of an earlier one. Returns what to tell the user."""
    target = directory / VENDORED_NAME
    if not directory.is_dir():
        raise VendorError(f"{directory} is not a directory; name the folder of your package")
    try:
        if target.is_symlink() or (target.exists() and not _is_copy(target)):
            raise VendorError(f"{target} exists, and is not a copy that this command made")
        _replace(target, dict(_files()))
    except OSError as error:
        raise VendorError(f"cannot write {target}: {error.strerror}") from error
    return (
        f"Copied the runtime to {escape(str(target))}. For `transpile fix` to import it, add to "
        f'pyproject.toml:\n\n[tool.transpile]\nvendored-in = "{_package_name(directory)}"'
    )


def _is_copy(folder: Path) -> bool:
    first = folder / "__init__.py"
    return first.is_file() and first.read_bytes().startswith(_MARK.encode())


def _replace(target: Path, files: dict[Path, str]) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".transpile-") as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        for name, text in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(text.encode())
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def _files() -> Iterator[tuple[Path, str]]:
    """What rewritten code can reach. The folder also holds parts of `compile` and `explain`."""
    header = f"{_MARK} from transpile {importlib.metadata.version('transpile')}. Do not edit.\n"
    waiting, seen = [_FOLDER / "__init__.py"], set()
    while waiting:
        if (path := waiting.pop()) not in seen:
            seen.add(path)
            name, text = path.relative_to(_FOLDER), path.read_text(encoding="utf-8")
            waiting += _imported_by(text)
            # With relative imports, the copy works wherever the project moves it.
            relative = _OWN_IMPORT.sub(rf"\1{'.' * len(name.parts)}\2", text)
            yield name, header + _UNCHECKED + relative


def _imported_by(text: str) -> Iterator[Path]:
    for _, module, names in _OWN_IMPORT.findall(text):
        base = _FOLDER.joinpath(*module.split("."))
        for stem in (base, *(base / name for name in re.findall(r"\w+", names))):
            yield from filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py")))


def _package_name(directory: Path) -> str:
    """Empty for a folder of scripts, from which the copy is imported by its own name."""
    folder, parts = directory.resolve(), list[str]()
    while (folder / "__init__.py").is_file() and _is_importable(folder.name):
        parts.insert(0, folder.name)
        folder = folder.parent
    return ".".join(parts)


def _is_importable(name: str) -> bool:
    """A checkout such as `my-project` may have an `__init__.py`, and is still no package."""
    return name.isidentifier() and not iskeyword(name)
