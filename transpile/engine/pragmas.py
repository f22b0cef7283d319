"""Puts a `# type: ignore` or `# noqa` back beside its code, after its own line has gone."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any

from transpile.analysis.python.text import Edit, Text, last_line

PRAGMA = re.compile(r"#\s*((type|pyright):\s*ignore|noqa)\b")


def pragma_edits(twins: Mapping[ast.AST, Any], text: Text, original: Text) -> Iterator[Edit]:
    """The comment of an `if` was moved above the new code. It goes to the line of the test."""
    stranded = {
        line: comment
        for line, comment in text.comments.items()
        if PRAGMA.match(comment) and text.line(line).strip() == comment.strip()
    }
    if not stranded:
        return
    homes: dict[int, int] = {}
    in_strings: set[int] = set()
    for node, twin in twins.items():
        if isinstance(node, ast.Name) and twin.lineno in original.comments:
            if original.segment(twin) == node.id:  # A rule's own names are placed at the site too.
                homes[twin.lineno] = min(node.lineno, homes.get(twin.lineno, node.lineno))
        elif isinstance(node, ast.Constant | ast.JoinedStr):
            in_strings.update(range(node.lineno, last_line(node)))
    taken = {*text.comments, *in_strings}
    for old, new in sorted(homes.items()):
        comment = original.comments[old]
        above = [line for line, other in stranded.items() if other == comment and line < new]
        if above and new not in taken and not text.line(new).endswith("\\"):
            del stranded[line := max(above)]
            taken.add(new)
            yield Edit(text.line_start(line), text.line_start(line + 1), "")
            yield Edit(text.line_end(new), text.line_end(new), f"  {comment}")
