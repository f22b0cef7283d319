"""Finds the comments that a fix would drop, and a place for each in the new code."""

from __future__ import annotations

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import dropwhile

import libcst as cst

from transpile.analysis.python.text import Located, Text, last_line

_Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement
_FOR_A_TOOL = re.compile(r"#\s*([a-z]+:|noqa)")


def lost_comments(text: Text, lines: range, new: cst.Module, copied: Collection[str]) -> list[str]:
    comments = [text.comments[line] for line in lines if line in text.comments]
    if not comments:
        return []
    kept = _Comments()
    new.visit(kept)
    kept.seen.update(copied)
    lost = []
    for comment in comments:
        kept.seen[comment] -= 1
        if kept.seen[comment] < 0:
            lost.append(comment)
    return lost


class _Comments(cst.CSTVisitor):
    def __init__(self) -> None:
        self.seen: Counter[str] = Counter()

    def visit_Comment(self, node: cst.Comment) -> None:
        self.seen[node.value] += 1


def with_header_comment(new: cst.Module, old: ast.stmt, comment: str) -> cst.Module:
    """An `if` that is written again keeps the comment beside it, which may be a suppression."""
    first, *rest = new.body
    if not (isinstance(old, ast.If) and isinstance(first, cst.If)):
        return new
    header = cst.TrailingWhitespace(cst.SimpleWhitespace("  "), cst.Comment(comment))
    return new.with_changes(body=[first.with_deep_changes(first.body, header=header), *rest])


def with_comments_in_call(
    new: cst.Module, old: ast.stmt, text: Text, lost: list[str]
) -> tuple[cst.Module, list[str]]:
    """What was said of a second arm that has no function goes above its lambda. Gives the rest."""
    if not (lost and isinstance(old, ast.If) and old.orelse):
        return new, lost
    *functions, last = new.body
    match last:
        case cst.SimpleStatementLine(body=[cst.Assign() | cst.Expr() | cst.Return() as statement]):
            call = statement.value
        case _:
            return new, lost
    if not (isinstance(call, cst.Call) and [type(a.value) for a in call.args[2:3]] == [cst.Lambda]):
        return new, lost
    moved = Counter(_on_second_arm(old, text)) & Counter(lost)
    if not moved or _start_of_second_arm(list(new.body), old)[1]:
        return new, lost
    indent = cst.SimpleWhitespace("    ")
    above = [cst.EmptyLine(whitespace=indent, comment=cst.Comment(c)) for c in moved.elements()]
    gap = cst.ParenthesizedWhitespace(empty_lines=above, indent=True, last_line=indent)
    last = last.with_deep_changes(call.args[1], comma=cst.Comma(whitespace_after=gap))
    rest = list(lost)
    for comment in moved.elements():
        rest.remove(comment)
    return new.with_changes(body=[*functions, last]), rest


def _on_second_arm(old: ast.If, text: Text) -> list[str]:
    """From the `else` and the comments level with it. One for a tool has its own place."""
    lines = range(last_line(old.body[-1]) + 1, last_line(old) + 1)
    own = dropwhile(lambda n: text.indent(n) != text.indent(old.lineno), lines)
    comments = (text.comments[line] for line in own if line in text.comments)
    return [comment for comment in comments if not _FOR_A_TOOL.match(comment)]


def with_comments_on_arms(
    new: cst.Module, old: ast.stmt, last: Located, text: Text, lost: list[str]
) -> tuple[cst.Module, list[str]]:
    """What was said of an arm goes above its function or, if it has none, above the call.

    Also gives the comments that are left for the top, where the first arm stands.
    """
    if not (isinstance(old, ast.If) and isinstance(new.body[0], cst.FunctionDef)):
        return new, lost
    body, call = list(new.body), len(new.body) - 1
    start, is_own = _start_of_second_arm(body, old)
    # After an early return, the second arm is the code below the `if`.
    end = old.orelse[0].lineno if old.orelse else last_line(last)
    on_else = set(map(text.comments.get, range(last_line(old.body[-1]) + 1, end)))
    inside = set(map(text.comments.get, range(old.body[0].lineno, last_line(last) + 1)))
    places: dict[int | None, list[str]] = defaultdict(list)
    for comment in lost:
        if comment in on_else and is_own:
            places[start].append(comment)
        else:
            places[call if comment in inside or start == 0 else None].append(comment)
    for index in {start, call}:
        body[index] = _under(body[index], places[index])
    return new.with_changes(body=body), places[None]


def _start_of_second_arm(body: list[_Statement], old: ast.If) -> tuple[int, bool]:
    """Its first function, or else the call, and whether that function is the one under `else`.

    It is not if the arm is itself a `where`, and only the second arm of that has a function.
    """
    first, second = ({getattr(s, "name", None) for s in arm} for arm in (old.body, old.orelse))
    for index, statement in enumerate(body):
        name = statement.name.value if isinstance(statement, cst.FunctionDef) else ""
        if name in second:
            return index, not name.startswith("_else")
        if name.startswith("_else") and name not in first:
            return index, True
    return len(body) - 1, False


def _under(statement: _Statement, comments: list[str]) -> _Statement:
    """The comments go below its blank lines, and above any that it has."""
    above = statement.leading_lines
    gap = next((index for index, line in enumerate(above) if line.comment), len(above))
    lines = [cst.EmptyLine(comment=cst.Comment(comment)) for comment in comments]
    return statement.with_changes(leading_lines=[*above[:gap], *lines, *above[gap:]])
