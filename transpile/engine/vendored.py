"""Points a module's imports of the runtime at the project's own copy."""

from __future__ import annotations

import ast

from transpile.analysis.python.text import Edit, Text, parse
from transpile.settings import VENDORED_NAME

_BOM = "\ufeff"


def importing_copy(source: str, package: str | None) -> str:
    """`package` holds the copy. It is empty for a top-level copy, and None if there is none."""
    if package is None or "transpile" not in source:
        return source
    text = Text(source.removeprefix(_BOM))
    start = f"from {package} import" if package else "import"
    edits = []
    for node in ast.walk(parse(text.source)):
        match node:
            case ast.ImportFrom("transpile", [ast.alias("runtime", name)], 0):
                line = f"{start} {VENDORED_NAME} as {name or 'runtime'}"
                edits.append(Edit(text.start(node), text.end(node), line))
    return _BOM * source.startswith(_BOM) + text.edited(edits).source if edits else source
