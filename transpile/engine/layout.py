"""Lets black lay out the statements that rules wrote or made too long, and no others."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from transpile.analysis.python.syntax import called_name, walk
from transpile.analysis.python.text import Edit, Text, is_compound, last_line, parse
from transpile.engine.pragmas import PRAGMA

_BLACK_INDENT = "    "
_ENDS_IN_STRING = re.compile(r"""["'],?$""")


def layout_edits(
    statements: Iterable[ast.stmt], text: Text, indent_unit: str, line_length: int, is_off: bool
) -> Iterable[Edit]:
    """`is_off` is whether a comment above `text` has turned formatting off."""
    for statement in statements:
        if _is_exempt(statement, text, is_off):
            continue
        if is_compound(statement):
            yield from _wrapped_header(statement, text, indent_unit, line_length)
            continue
        if not (text.starts_line(statement) and text.ends_line(statement)):
            continue
        source, width = text.segment(statement), len(text.indent(statement.lineno).expandtabs(4))
        is_short = statement.lineno == last_line(statement) and width + len(source) <= line_length
        if is_short and not _has_marked_bound(statement):
            yield from _comment_above(statement, text, line_length)
            continue
        new = _joined(_black(source, width, line_length), statement, text, indent_unit)
        rest = text.source[text.end(statement) : text.line_end(last_line(statement))]
        if new != source and _is_equivalent(new + rest, source + rest):
            yield Edit(text.start(statement), text.end(statement), new)


def _has_marked_bound(statement: ast.stmt) -> bool:
    """Black puts spaces around the colon of a slice once a bound is a call."""
    slices = (node for node in walk(statement) if isinstance(node, ast.Slice))
    return any(called_name(bound) == "ahead" for s in slices for bound in ast.iter_child_nodes(s))


def _wrapped_header(statement: ast.stmt, text: Text, unit: str, line_length: int) -> Iterable[Edit]:
    """For a `def` or an `if` that a rule wrote, or moved further in."""
    number, start = statement.lineno, text.start(statement)
    header = text.source[start : text.line_end(number)]
    is_bare = header.endswith(":") and number not in text.comments and not text.is_elif(statement)
    if is_bare and len(text.line(number)) > line_length:
        width = len(text.indent(number).expandtabs(4))
        new = _joined(_black(f"{header} pass", width, line_length)[:-1], statement, text, unit)
        if _is_equivalent(f"{new} pass", f"{header} pass"):
            yield Edit(start, text.line_end(number), new)


def _joined(lines: list[str], statement: ast.stmt, text: Text, unit: str) -> str:
    indent = text.indent(statement.lineno)
    depth = len(indent.expandtabs(4)) // 4
    reindented = (_reindented(line, depth, indent, unit) for line in lines)
    return text.newline_at(statement.lineno).join(reindented).lstrip()


def _comment_above(statement: ast.stmt, text: Text, line_length: int) -> Iterable[Edit]:
    """Moves a remark that no longer fits beside its line. One with a colon may be for a tool."""
    number = statement.lineno
    comment = text.comments.get(number, "")
    if comment and ":" not in comment and len(text.line(number)) > line_length:
        above = comment + text.newline_at(number) + text.indent(number)
        yield Edit(text.start(statement), text.line_end(number), above + text.segment(statement))


def fits(statement: ast.stmt, text: Text, line_length: int) -> bool:
    lines = range(statement.lineno, last_line(statement) + 1)
    return all(len(text.line(line)) <= line_length for line in lines)


def _is_equivalent(new: str, old: str) -> bool:
    """Indenting a line inside a string changes the string, and black may merge comments."""
    if [*Text(new).comments.values()] != [*Text(old).comments.values()]:
        return False
    try:
        return ast.dump(parse(new)) == ast.dump(parse(old))
    except SyntaxError:
        return False


def _is_exempt(statement: ast.stmt, text: Text, is_off: bool) -> bool:
    """Whether a `# fmt:` comment tells formatters to keep away, or a pragma needs its one line."""
    is_off = text.is_formatting_off(statement.lineno, is_off)
    comment = text.comments.get(last_line(statement), "")
    is_silenced = statement.lineno == last_line(statement) and PRAGMA.match(comment)
    return is_off or bool(is_silenced or re.search(r"fmt:\s*skip", comment))


def _black(source: str, width: int, line_length: int) -> list[str]:
    import black  # slow to import, and the import hook never needs it

    depth = width // 4
    headers = "".join(f"{_BLACK_INDENT * level}if 1:\n" for level in range(depth))
    body = _BLACK_INDENT * depth + re.sub(r"\r\n?", "\n", source)
    mode = black.Mode(line_length=line_length - width % 4, string_normalization=False)
    try:
        body = black.format_str(f"{headers}{body}\n", mode=mode).removeprefix(headers)
        if any(_ENDS_IN_STRING.search(line[mode.line_length :]) for line in body.split("\n")):
            mode.enabled_features = {black.Preview.string_processing}
            body = black.format_str(headers + body, mode=mode).removeprefix(headers)
    except black.InvalidInput:
        return body.split("\n")
    return body.removesuffix("\n").split("\n")


def _reindented(line: str, depth: int, indent: str, unit: str) -> str:
    levels, spare = divmod(len(line) - len(line.lstrip(" ")), 4)
    if levels < depth or not line:
        return line
    return indent + unit * (levels - depth) + " " * spare + line.lstrip(" ")
