"""Gives statements lines of their own, where a fix cannot share one. The tree stays the same."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence

from transpile.analysis.python.text import Edit, Located, Text, last_line
from transpile.rule import Code

Parent = Callable[[ast.AST], ast.AST]


def edits_for_room(
    code: Code, replaced: Sequence[Located], text: Text, parent_of: Parent, unit: str
) -> Iterator[Edit]:
    first, last = replaced[0], replaced[-1]
    if not isinstance(first, ast.stmt):
        return
    runs = [hole for hole in code._holes.values() if isinstance(hole, Sequence)]
    holds_comment = any(line in text.comments for line in range(first.lineno, last_line(last)))
    if runs or holds_comment or "\n" in code._text or len(replaced) > 1:
        yield from _apart(replaced, text, parent_of, unit)
    for run in runs:
        if any(map(text.starts_line, run[1:])):
            yield from _apart(run, text, parent_of, unit)


def _apart(run: Sequence[Located], text: Text, parent_of: Parent, unit: str) -> Iterator[Edit]:
    if text.starts_line(run[0]) and text.ends_line(run[-1]):
        return
    parent = parent_of(run[0])
    fields = (value for _, value in ast.iter_fields(parent))
    block = next(value for value in fields if isinstance(value, list) and run[0] in value)
    if text.starts_line(block[0]):
        indent = text.indent(block[0].lineno)
        moving = [run[0], *block[block.index(run[-1]) + 1 :][:1]]
    else:  # as in `if flag: a; b`
        header = parent.pattern if isinstance(parent, ast.match_case) else parent
        indent, moving = text.indent(getattr(header, "lineno", 1)) + unit, block
    # A suppression covers its line, and must not lose the statements there.
    lines = range(run[0].lineno, last_line(moving[-1]) + 1)
    if any("transpile:" in text.comments.get(line, "") for line in lines):
        return
    for statement in (statement for statement in moving if not text.starts_line(statement)):
        start = end = text.start(statement)
        while text.source[start - 1] in " \t\f\r\n\\;":
            start -= 1
        yield Edit(start, end, text.newline_at(statement.lineno) + indent)
