"""Structural matching of libcst trees. Layout, comments and parentheses do not count.

`libcst.matchers` would take longer to import than a whole file takes to rewrite.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import libcst as cst

from transpile.analysis.python.text import Text

_LAYOUT = re.compile(
    r".*whitespace.*|[lr](par|bracket|brace)|.*(comma|colon)|dot|equal"
    r"|leading_lines|header|footer|indent"
)


def matches(pattern: str, prefix: str, node: Any, text: Text) -> bool:
    """Whether the source of `node` has the shape of `pattern`, whose holes start with `prefix`."""
    is_statement = isinstance(node, ast.stmt)
    source = text.block([node]) if is_statement else text.segment(node)
    try:
        code = _parse(source, is_statement)
    except (cst.ParserSyntaxError, cst.CSTValidationError):
        return False
    shape = _parse(" " + pattern.replace("\n", "\n ") if is_statement else pattern, is_statement)
    return _Matcher(prefix).same(shape, code)


@functools.lru_cache(maxsize=256)
def _parse(source: str, is_statement: bool) -> cst.CSTNode:
    if not is_statement:
        return cst.parse_expression(f"({source})")
    wrapper = cst.ensure_type(cst.parse_module(f"if 1:\n{source}\n").body[0], cst.If)
    return _statements(wrapper.body)[0]


def _statements(block: cst.BaseSuite) -> list[cst.CSTNode]:
    """The same for `if a: b; c` as for an indented block."""
    lines = (s.body if isinstance(s, cst.SimpleStatementLine) else [s] for s in block.body)
    return [statement for line in lines for statement in line]


@functools.cache
def _fields(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if not _LAYOUT.fullmatch(field.name)]


class _Matcher:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._seen: dict[str, object] = {}

    def same(self, shape: Any, code: Any) -> bool:
        match shape:
            case cst.Name(name) if name.startswith(self._prefix):
                # A hole that comes twice stands for the same code twice.
                first = self._seen.setdefault(name, code)
                return code is not None and (first is code or self.same(first, code))
            case cst.BaseSuite() if isinstance(code, cst.BaseSuite):
                return self._all_same(_statements(shape), _statements(code))
            case cst.Else(body) if isinstance(code, cst.If):  # an `elif`
                return self._all_same(_statements(body), [code])
            case cst.SimpleString() if isinstance(code, cst.SimpleString):
                return shape.evaluated_value == code.evaluated_value
            case cst.CSTNode():
                return type(shape) is type(code) and all(
                    self.same(getattr(shape, name), getattr(code, name))
                    for name in _fields(type(shape))
                )
            case list() | tuple():
                return self._all_same(shape, code)
        return bool(shape == code)

    def _all_same(self, shapes: Sequence[Any], codes: Sequence[Any]) -> bool:
        match shapes:
            case [cst.Expr(cst.Name(name))] | [
                cst.SubscriptElement(cst.Index(cst.Name(name)))
            ] if name.startswith(self._prefix):
                return True  # a whole block, or a whole index
            case [*first, cst.Arg(cst.Name(name), star="*")] if name.startswith(self._prefix):
                return self._all_same(first, codes[: len(first)])
        return len(shapes) == len(codes) and all(map(self.same, shapes, codes))
