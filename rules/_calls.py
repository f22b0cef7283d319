"""Writes a call again with some of its parts exchanged."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from transpile.rule import Code


def call_with(call: ast.Call, changes: Mapping[ast.expr, Code | str]) -> Code:
    """`changes` may hold the callee and any of the arguments."""

    def part(prefix: str, expr: ast.expr) -> Code:
        if isinstance(expr, ast.Starred):
            prefix, expr = "*", expr.value
        return Code("{prefix}{value}", prefix=prefix, value=changes.get(expr, expr))

    arguments = [part("", argument) for argument in call.args]
    arguments += [part(f"{k.arg}=" if k.arg else "**", k.value) for k in call.keywords]
    return Code("{callee}({list})", callee=part("", call.func), list=Code.join(", ", arguments))
