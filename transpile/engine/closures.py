"""Tells ruff that the arms in a loop are safe.

Its rule B023 reports a function that reads a loop's variables, in case it is called in a later
iteration. The runtime calls an arm at once.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from transpile.analysis.python.syntax import (
    Comprehension,
    Function,
    Loop,
    parameters_of,
    path_of,
    walk,
)
from transpile.analysis.python.text import Edit, Text, last_line, parse
from transpile.settings import VENDORED_NAME

_BOM = "\ufeff"
_START, _END = "# ruff: disable[B023] (the runtime calls arms at once)", "# ruff: enable[B023]"
_MARK = re.compile(r"#\s*ruff:\s*(disable|enable)\[[^\]]*\bB023\b")
_FOR_WHOLE_FILE = re.compile(r"#\s*(ruff|flake8):\s*noqa(\s*$|:.*\bB023\b)")
_RUNTIME = re.compile(rf"(?:transpile import runtime|{VENDORED_NAME}) as (\w+)")
_Closure = Function | ast.Lambda


def with_closures_allowed(source: str) -> str:
    """Puts a pair of comments around each outermost loop in which ruff would report an arm."""
    text, runtime = Text(source.removeprefix(_BOM)), set(_RUNTIME.findall(source))
    if not runtime or any(map(_FOR_WHOLE_FILE.match, text.comments.values())):
        return source
    edits = []
    for loop in _loops(parse(text.source).body, text, runtime):
        if not _is_covered(loop, text):
            indent, newline = text.indent(loop.lineno), text.newline_at(loop.lineno)
            start, end = text.line_start(_top(loop, text)), text.line_end(_bottom(loop, text))
            edits.append(Edit(start, start, indent + _START + newline))
            edits.append(Edit(end, end, newline + indent + _END))
    return _BOM * source.startswith(_BOM) + text.edited(edits).source if edits else source


def _loops(block: Iterable[ast.AST], text: Text, runtime: set[str]) -> Iterator[ast.stmt]:
    """The loop statements, and the other statements that hold a comprehension."""
    for node in block:
        if isinstance(node, ast.ExceptHandler | ast.match_case):
            yield from _loops(node.body, text, runtime)
        elif isinstance(node, ast.stmt) and any(name in text.segment(node) for name in runtime):
            is_reported = any(_is_reported(loop, runtime) for loop in _own_loops(node, text))
            if is_reported and text.starts_line(node) and text.ends_line(node):
                yield node
            else:
                yield from _loops(ast.iter_child_nodes(node), text, runtime)


def _own_loops(statement: ast.stmt, text: Text) -> Iterator[ast.AST]:
    """With those in its `elif` tests, since no range can start at an `elif`."""
    if isinstance(statement, Loop):
        yield statement
    elif not isinstance(statement, Function | ast.ClassDef):
        for node in walk(ast.iter_child_nodes(statement), stop=ast.stmt):
            if isinstance(node, Comprehension):
                yield node
            elif isinstance(node, ast.If) and text.is_elif(node):
                yield from _own_loops(node, text)


def _top(loop: ast.stmt, text: Text) -> int:
    """A comment above the loop may be for another tool, which looks at the next line."""
    lines = range(text.first_line_with_comments(loop.lineno), loop.lineno)
    others = [line for line in lines if text.indent(line) != text.indent(loop.lineno)]
    return others[-1] + 1 if others else lines.start


def _bottom(loop: ast.stmt, text: Text) -> int:
    """With the comments that end its body."""
    bottom, depth = last_line(loop), len(text.indent(loop.lineno))
    for number in range(bottom + 1, max(text.comments, default=0) + 1):
        if line := text.line(number).strip():
            if not (line.startswith("#") and len(text.indent(number)) > depth):
                break
            bottom = number
    return bottom


def _is_reported(loop: ast.AST, runtime: set[str]) -> bool:
    """As ruff decides it, so that no comment is unused."""
    nodes = list(walk(loop, stop=_Closure))
    varying = {name for node in nodes for name in _names(_targets(node), ast.Store)}
    calls = (node for node in nodes if isinstance(node, ast.Call))
    given = [
        argument
        for call in calls
        if (path_of(call.func) or "").partition(".")[0] in runtime
        for argument in call.args
    ]
    named = set(map(path_of, given))
    arms = [
        node
        for node in nodes
        if isinstance(node, _Closure) and (node in given or getattr(node, "name", "") in named)
    ]
    if any(not varying.isdisjoint(_borrowed(arm)) for arm in arms):
        return True
    inner = (node for node in walk(arms) if isinstance(node, Loop | Comprehension))
    return any(_is_reported(node, runtime) for node in inner)


def _targets(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Assign):
        return node.targets
    if isinstance(node, ast.AnnAssign | ast.AugAssign | ast.For | ast.AsyncFor | ast.comprehension):
        return [node.target]
    return []


def _borrowed(arm: _Closure) -> set[str]:
    body = arm.body if isinstance(arm.body, list) else [arm.body]
    own = _names(body, ast.Store) | {parameter.arg for parameter in parameters_of(arm)}
    return _names(body, ast.Load) - own


def _names(nodes: Iterable[ast.AST], use: type[ast.expr_context]) -> set[str]:
    return {n.id for n in walk(nodes) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _is_covered(loop: ast.stmt, text: Text) -> bool:
    """A range with no end lasts as long as its block."""
    marks = [(n, _MARK.match(comment)) for n, comment in text.comments.items() if n < loop.lineno]
    start, word = max(((n, mark[1]) for n, mark in marks if mark), default=(0, "enable"))
    if word == "enable":
        return False
    lines = (text.line(number) for number in range(start, loop.lineno + 1))
    return all(line.startswith(text.indent(start)) for line in lines if line.strip())
