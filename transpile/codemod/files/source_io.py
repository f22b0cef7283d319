"""Reads and writes source files, and keeps their encoding and newlines."""

from __future__ import annotations

import codecs
import os
import stat
import tokenize
from pathlib import Path

from transpile.atomic_write import write_atomically
from transpile.findings import RewriteError


class WriteRefused(Exception):
    """Replacing the file would go against its owner's wishes, or lose their work."""


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def contents_of(path: Path) -> bytes | None:
    """None if it cannot be read. A pipe is not read, since it can be read only once."""
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return None


def decode(data: bytes) -> tuple[str, str]:
    """The text of a source file, newlines untouched, and the codec that restores its bytes."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise RewriteError("cannot decode: the file is UTF-16; save it as UTF-8")
    try:
        encoding, _ = tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)
        return data.decode(encoding), encoding
    except (SyntaxError, LookupError) as error:
        raise RewriteError(f"cannot decode: {error}") from error
    except UnicodeDecodeError as error:
        lines = error.object[: error.start + 1].splitlines()
        column = len(lines[-1][:-1].decode(error.encoding, "replace")) + 1
        cause = f"cannot decode as {error.encoding}: {error.reason}"
        raise RewriteError(cause, len(lines), column) from error


def encode(text: str, encoding: str, old_text: str, old: bytes) -> bytes:
    """The bytes for `text`, in a file whose `old` bytes were decoded to `old_text`."""
    if old_text.encode(encoding) != old:
        raise RewriteError(f"saving as {encoding} would alter other text; convert to UTF-8")
    return text.encode(encoding)


def replace(path: Path, old: bytes, new: bytes) -> None:
    """Swaps the contents `old` for `new` in one step: the file is never half written."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise WriteRefused("not a regular file")
    # A rename needs no permission on the file itself.
    if not status.st_mode & 0o222 or not os.access(path, os.W_OK):
        raise WriteRefused("the file is read-only")

    def check_unchanged() -> None:
        if path.read_bytes() != old:
            raise WriteRefused("the file changed during this run")

    write_atomically(path, new, check_unchanged)
