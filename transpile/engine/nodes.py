"""Quick passes over a whole syntax tree. None is recursive, so depth is no danger."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

Nodes = Mapping[type, list[Any]]
"""The nodes of a function, by their type. Annotations are left out."""
_PASSED_OVER = {"annotation", "attr", "ctx", "id", "op", "ops", "returns", "type_comment"}
_fields: dict[type, list[str]] = {ast.Constant: []}


def by_type(root: ast.AST) -> tuple[Nodes, int]:
    """Also gives the number of levels in the tree."""
    found: dict[type, list[Any]] = defaultdict(list)
    level: list[Any] = [root]
    depth = 0
    while level:
        below: list[Any] = []
        for node in level:
            found[kind := type(node)].append(node)
            if kind not in _fields:
                _fields[kind] = [f for f in getattr(kind, "_fields", ()) if f not in _PASSED_OVER]
            for name in _fields[kind]:
                if type(value := getattr(node, name)) is list:
                    below += value
                else:
                    below.append(value)
        level, depth = below, depth + 1
    return found, depth


def copies(root: ast.AST) -> dict[ast.AST, Any]:
    """Copies a tree, with all that is noted on its nodes. Maps each node to its copy."""
    made: dict[ast.AST, Any] = {}
    pending = []

    def copy(value: object) -> object:
        if not isinstance(value, ast.AST) or isinstance(value, ast.expr_context):
            return value
        made[value] = new = type(value).__new__(type(value))
        vars(new).update(vars(value))
        pending.append(new)
        return new

    copy(root)
    while pending:
        fields = vars(node := pending.pop())
        for name in node._fields:
            value = fields.get(name)
            fields[name] = list(map(copy, value)) if type(value) is list else copy(value)
    return made
