"""Copies the runtime into a project that is not to depend on transpile."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from keyword import iskeyword
from pathlib import Path

from transpile.cli.options import Commands, add_command
from transpile.errors import UsageError
from transpile.settings import VENDORED_NAME
from transpile.terminal import escape, print_encodable

_FOLDER = Path(__file__).parents[1] / "runtime"
_MARK = "# Copied by `transpile vendor`"
# The project's own checkers have other settings, and their findings here would be no use to it.
_UNCHECKED = "# ruff: noqa\n# fmt: off\n# mypy: ignore-errors\n"
_SUBPACKAGE = "_private"
_FLATTENED = "|".join(
    p.parent.name for p in _FOLDER.glob("*/__init__.py") if p.parent.name != _SUBPACKAGE
)
_OWN_IMPORT = re.compile(rf"(?m)^( *from )transpile\.runtime(?:\.(?:{_FLATTENED})\b)?\.?([\w.]*)")


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = add_command(
        commands,
        "vendor",
        "copy the runtime into a project",
        "Rewritten code then needs no transpile. Run it again to update the copy.",
    )
    parser.add_argument("directory", metavar="DIR", help="the package that is to hold the copy")
    return parser


def run(options: argparse.Namespace) -> int:
    if not options.directory:
        raise UsageError("a path is empty")
    print_encodable(sys.stdout, vendor(Path(options.directory)))
    return 0


def vendor(directory: Path) -> str:
    """Puts the copy into `directory`, in place of an earlier one. Returns what to tell the user."""
    target = directory / VENDORED_NAME
    if not directory.is_dir():
        raise UsageError(f"{directory} is not a directory; name the folder of your package")
    try:
        if target.is_symlink() or (target.exists() and not _is_copy(target)):
            raise UsageError(f"{target} exists, and is not a copy that this command made")
        _replace(target, dict(_files()))
    except OSError as error:
        raise UsageError(f"cannot write {target}: {error.strerror}") from error
    return (
        f"Copied the runtime to {escape(str(target))}. For `transpile fix` to import it, add to "
        f'pyproject.toml:\n\n[tool.transpile]\nvendored-in = "{_package_name(directory)}"'
    )


def _is_copy(folder: Path) -> bool:
    first = folder / "__init__.py"
    return first.is_file() and first.read_bytes().startswith(_MARK.encode())


def _replace(target: Path, files: dict[Path, str]) -> None:
    import tempfile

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
    """The copy is two packages, which builds list by name. So other subfolders are flattened."""
    import importlib.metadata

    header = f"{_MARK} from transpile {importlib.metadata.version('transpile')}. Do not edit.\n"
    for path in _FOLDER.rglob("*.py"):
        name = path.relative_to(_FOLDER)
        if name.parent.name not in ("", _SUBPACKAGE):
            if name.name == "__init__.py":
                continue
            name = Path(name.name)
        # With relative imports, the copy works wherever the project moves it.
        text = _OWN_IMPORT.sub(rf"\1{'.' * len(name.parts)}\2", path.read_text(encoding="utf-8"))
        yield name, header + _UNCHECKED + text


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
