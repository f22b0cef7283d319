"""Whether a line makes text to look something up, and not for a message.

Non-strict export formats a number that depends on data as its symbol's name. `table.get(f"e{n}")`
would silently miss.
"""

from __future__ import annotations

import ast
import functools
import linecache

from transpile.live.breaks import Place

_LOOKUPS = "get", "getattr", "hasattr", "pop"


def makes_key(place: Place) -> bool:
    return place[1] in _lines_with_keys("".join(linecache.getlines(place[0])))


@functools.lru_cache(maxsize=16)
def _lines_with_keys(source: str) -> set[int]:
    try:
        functions = [
            node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)
        ]
    except SyntaxError:
        return set()
    texts: list[ast.expr] = []
    for function in functions:
        keys = [key for node in ast.walk(function) for key in _keys_of(node)]
        names = {key.id for key in keys if isinstance(key, ast.Name)}
        for node in ast.walk(function):
            match node:
                case ast.Assign([ast.Name(name)], value) if name in names:
                    keys.append(value)
        texts += filter(_is_formatting, keys)
    return {line for text in texts for line in range(text.lineno, (text.end_lineno or 0) + 1)}


def _keys_of(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Subscript(_, key):
            return [key]
        case ast.Compare(first, _, others):
            return [first, *others]
        case ast.Call(ast.Attribute(_, name) | ast.Name(name), args) if name in _LOOKUPS:
            return args
    return []


def _is_formatting(expr: ast.expr) -> bool:
    match expr:
        case ast.JoinedStr() | ast.Call(ast.Name("str") | ast.Attribute(_, "format")):
            return True
        case ast.BinOp(ast.Constant(str()), ast.Mod()):
            return True
        case ast.BinOp(first, ast.Add(), second):
            return _is_formatting(first) or _is_formatting(second)
    return False
