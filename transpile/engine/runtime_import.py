"""Chooses the name under which a module reaches the runtime, and where to import it."""

from __future__ import annotations

import ast
import itertools
import re

from transpile.engine.text import Edit, Text, first_line, last_line

# The underscore keeps the name out of `import *`, where it could replace or be replaced by another.
_PREFERRED_NAME = "_rt"


def imported_name(tree: ast.Module) -> str | None:
    """The name that the module already has for the runtime, unless something else uses it too."""
    for statement in tree.body:
        match statement:
            case ast.ImportFrom("transpile", [ast.alias("runtime", str(name))], 0):
                if not any(_rebinds(node, name) for node in ast.walk(tree)):
                    return name
    return None


def _rebinds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Name):
        return node.id == name and not isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.arg) and node.arg == name


def unused_name(source: str) -> str:
    names = (f"{_PREFERRED_NAME}{n if n > 1 else ''}" for n in itertools.count(1))
    return next(name for name in names if not re.search(rf"\b{name}\b", source))


def add_import(tree: ast.Module, text: Text, name: str, first_use: int) -> Edit:
    """Adds the import to `tree`, ahead of the line `first_use`, and returns the same edit."""
    line = f"from transpile import runtime as {name}"
    index = _index_for_import([node for node in tree.body if last_line(node) < first_use])
    while index and tree.body[index].lineno == last_line(tree.body[index - 1]):
        index += 1  # statements joined by semicolons
    if index:
        neighbour = tree.body[index - 1]
        offset, new = text.line_end(last_line(neighbour)), text.newline + line
    else:
        neighbour = tree.body[0]
        offset, new = text.line_start(first_line(neighbour)), line + text.newline
    statement = ast.parse(line).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, neighbour)
    tree.body.insert(index, statement)
    return Edit(offset, offset, new)


def _index_for_import(body: list[ast.stmt]) -> int:
    """After torch's import if there is one: what comes before it may be setting torch up."""
    after_torch = (i + 1 for i, node in enumerate(body) if _package(node).startswith("torch"))
    index = next(after_torch, None)
    if index is None:
        has_docstring = ast.get_docstring(ast.Module(body, [])) is not None
        leading = itertools.takewhile(_package, body[has_docstring:])
        return has_docstring + len(list(leading))
    while index < len(body) and _sorts_before_ours(body[index], body[index - 1]):
        index += 1
    return index


def _sorts_before_ours(statement: ast.stmt, previous: ast.stmt) -> bool:
    package = _package(statement)
    if not package or package == "." or statement.lineno > last_line(previous) + 1:
        return False
    return isinstance(statement, ast.Import) or package.lower() < "transpile"


def _package(statement: ast.stmt) -> str:
    """The top-level package that a statement imports: a dot if relative, empty if no import."""
    if isinstance(statement, ast.ImportFrom):
        return "." if statement.level else (statement.module or "").partition(".")[0]
    return statement.names[0].name.partition(".")[0] if isinstance(statement, ast.Import) else ""
