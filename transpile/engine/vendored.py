"""Points a module's imports of the runtime at the project's own copy."""

from __future__ import annotations

import ast
import re
from pathlib import Path

from transpile.analysis.python.text import Edit, Text, parse
from transpile.findings import RewriteError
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


def check_copy(source: str, package: str | None, file: Path) -> None:
    """Raises RewriteError if `source` calls a function that an older copy of the runtime lacks."""
    if package is None or not (imported := re.search(rf"{VENDORED_NAME} as (\w+)", source)):
        return
    inside = Path(*package.split("."), VENDORED_NAME, "__init__.py")
    copies = (folder / inside for folder in file.absolute().parents)
    if copy := next(filter(Path.is_file, copies), None):
        defined = re.findall(r"^def (\w+)", copy.read_text(encoding="utf-8"), re.MULTILINE)
        if missing := set(re.findall(rf"\b{imported[1]}\.(\w+)\(", source)).difference(defined):
            cause = f"the project's copy of the runtime has no `{min(missing)}`"
            raise RewriteError(f"{cause}; run `transpile vendor` again")
