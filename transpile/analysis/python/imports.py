"""What the names that a module imports stand for."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

_C_LOADERS = {"CDLL", "LoadLibrary", "PyDLL", "WinDLL", "dlopen", "load_library"}
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")


def dotted_parts(expr: ast.expr) -> list[str] | None:
    """Splits `a.b.c` into its names. Any other kind of expression gives None."""
    attributes = []
    while isinstance(expr, ast.Attribute):
        attributes.append(expr.attr)
        expr = expr.value
    return [expr.id, *reversed(attributes)] if isinstance(expr, ast.Name) else None


class Imports:
    """The imports of a module, in whatever scope they stand.

    Where two imports bind one name, as in `try: ... except ImportError: ...`, the first counts.
    """

    def __init__(self, tree: ast.Module) -> None:
        self.roots: set[str] = set()
        """The top-level packages that are imported. Relative imports add none."""
        self.names: dict[str, str] = {}
        """Each bound name, with the dotted name that it stands for."""
        self.starred: list[str] = []
        """The prefix, such as `pkg.mod.` or `..`, of the names from each `import *`."""
        self.c_libraries: set[str] = set()
        """The variables that are given a shared library, as by `ctypes.CDLL`."""
        for statement in _statements(tree):
            if isinstance(statement, ast.Import):
                self._add_import(statement)
            elif isinstance(statement, ast.ImportFrom):
                self._add_from(statement)
            elif isinstance(statement, ast.Assign) and _loads_c_library(statement.value):
                names = (node.id for node in statement.targets if isinstance(node, ast.Name))
                self.c_libraries.update(names)

    def resolve(self, expr: ast.expr) -> str | None:
        """The full name of `expr`, such as `torch.nn.functional.relu` for `F.relu`.

        Relative imports keep their leading dots. None if `expr` does not start at an import.
        """
        parts = dotted_parts(expr)
        if parts is None or parts[0] not in self.names:
            return None
        return ".".join([self.names[parts[0]], *parts[1:]])

    def _add_import(self, statement: ast.Import) -> None:
        for alias in statement.names:
            root = alias.name.partition(".")[0]
            self.roots.add(root)
            self.names.setdefault(alias.asname or root, alias.name if alias.asname else root)

    def _add_from(self, statement: ast.ImportFrom) -> None:
        prefix = "." * statement.level
        if statement.module:
            prefix += f"{statement.module}."
            if not statement.level:
                self.roots.add(statement.module.partition(".")[0])
        for alias in statement.names:
            if alias.name == "*":
                self.starred.append(prefix)
            else:
                self.names.setdefault(alias.asname or alias.name, prefix + alias.name)


def _loads_c_library(value: ast.expr) -> bool:
    callee = value.func if isinstance(value, ast.Call) else None
    return getattr(callee, "attr", getattr(callee, "id", "")) in _C_LOADERS


def imports_on_load(block: Iterable[ast.stmt]) -> Iterator[ast.Import | ast.ImportFrom]:
    """The imports that may run when `block` runs as part of an imported module."""
    for statement in block:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            yield statement
        elif isinstance(statement, ast.Try | ast.With) or (
            isinstance(statement, ast.If)
            and not re.search("TYPE_CHECKING|__name__", ast.unparse(statement.test))
        ):
            yield from imports_on_load(statement.body)


def _statements(tree: ast.Module) -> Iterator[ast.AST]:
    """Yields statements in source order. Skipping expressions saves most of a full walk."""
    stack: list[ast.AST] = [tree]
    while stack:
        node = stack.pop()
        yield node
        for block in reversed(_BLOCKS) if hasattr(node, "body") or type(node) is ast.Match else ():
            stack.extend(reversed(getattr(node, block, ())))
