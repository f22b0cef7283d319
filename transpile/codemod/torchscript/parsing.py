"""Parses files for the search across files, in which a faulty one counts as empty."""

from __future__ import annotations

import ast
import warnings
from pathlib import Path

from transpile.codemod.files import source_io
from transpile.findings import RewriteError


def tree_of(file: Path, source: bytes | str | None = None) -> ast.Module:
    """`source` stands in for what the file holds."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source_io.python_in(file) if source is None else source)
    except (OSError, RewriteError, SyntaxError, ValueError, RecursionError, MemoryError):
        # The file is reported when its job reads it.
        return ast.Module(body=[], type_ignores=[])
