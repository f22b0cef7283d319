"""What the names that a module imports stand for."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from transpile.analysis.python.syntax import called_name, path_of, statements_in

_C_LOADERS = {"CDLL", "LoadLibrary", "PyDLL", "WinDLL", "dlopen", "load_library"}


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
        for statement in statements_in(tree.body):
            if isinstance(statement, ast.Import):
                self._add_import(statement)
            elif isinstance(statement, ast.ImportFrom):
                self._add_from(statement)
            elif isinstance(statement, ast.Assign) and called_name(statement.value) in _C_LOADERS:
                names = (node.id for node in statement.targets if isinstance(node, ast.Name))
                self.c_libraries.update(names)

    def resolve(self, expr: ast.expr) -> str | None:
        """The full name of `expr`, such as `torch.nn.functional.relu` for `F.relu`.

        Relative imports keep their leading dots. None if `expr` does not start at an import.
        """
        root, dot, rest = (path_of(expr) or "").partition(".")
        return self.names[root] + dot + rest if root in self.names else None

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
