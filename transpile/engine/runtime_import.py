"""Chooses the name under which a module reaches the runtime, and where to import it."""

from __future__ import annotations

import ast
import itertools
import re

from transpile import settings
from transpile.analysis.python.imports import imports_on_load
from transpile.analysis.python.text import Edit, Text, is_compound, last_line

# The underscore keeps the name out of `import *`, where it could replace or be replaced by another.
_PREFERRED_NAME = "_rt"
LATE_IMPORT = "  # noqa: E402"


def existing_import(tree: ast.Module) -> tuple[str, int] | None:
    """The module's own name for the runtime and its line, unless something else uses the name."""
    for statement in tree.body:
        match statement:
            case (
                ast.ImportFrom("transpile", [ast.alias("runtime", str(name))], 0)
                | ast.ImportFrom(_, [ast.alias(settings.VENDORED_NAME, str(name))])
                | ast.Import([ast.alias(settings.VENDORED_NAME, str(name))])
            ):
                others = (
                    node for node in ast.walk(tree) if node not in (statement, *statement.names)
                )
                if not any(_binds(node, name) for node in others):
                    return name, statement.lineno
    return None


def _binds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Name):
        return node.id == name and not isinstance(node.ctx, ast.Load)
    return name in (getattr(node, field, None) for field in ("arg", "asname", "name"))


def is_used(name: str, source: str) -> bool:
    return re.search(rf"\b{name}\.", source) is not None


def unused_name(source: str) -> str:
    names = (f"{_PREFERRED_NAME}{n if n > 1 else ''}" for n in itertools.count(1))
    taken = set(re.findall(rf"{_PREFERRED_NAME}(?<!\w{_PREFERRED_NAME})\d*\b", source))
    return next(name for name in names if name not in taken)


def torch_import_line(tree: ast.Module) -> int | None:
    """The end of the first top-level statement that imports torch when the module loads."""
    return next((last_line(node) for node in tree.body if _imports_torch(node)), None)


def add_import(block: list[ast.stmt], twin: list[ast.stmt], text: Text, name: str) -> Edit:
    """The edit that adds the import to `block`. It is added to `twin` at once."""
    line = f"from transpile import runtime as {name}"
    index = _index_for_import(block, name, text)
    statement = ast.parse(line).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, twin[max(index - 1, 0)])
    newline = text.newline_at(last_line(block[index - 1]) if index else block[0].lineno)
    # After a semicolon or a backslash, or in a one-line function.
    if not text.starts_line(block[index]) or (index and not text.ends_line(block[index - 1])):
        start = text.end(block[index - 1]) if index else text.start(block[0])
        edit = Edit(start, start, f"; {line}" if index else f"{line}; ")
    elif index:
        end, gap = text.line_end(last_line(block[index - 1])), 1 + is_compound(block[index - 1])
        line += LATE_IMPORT * (block[0].col_offset == 0 and is_late_after(block[:index]))
        is_spaced = gap == 2 and _has_spare_line_above(block[index], block[index - 1], text)
        through = text.line_end(last_line(block[index - 1]) + 1) if is_spaced else end
        edit = Edit(end, through, newline * gap + text.indent(block[0].lineno) + line)
    else:
        start = text.line_start(text.first_line_with_comments(text.top_line(block[0])))
        edit = Edit(start, start, text.indent(block[0].lineno) + line + newline)
    twin.insert(index, statement)
    return edit


def _has_spare_line_above(statement: ast.stmt, previous: ast.stmt, text: Text) -> bool:
    """After an import, isort wants two blank lines only above a definition."""
    is_definition = isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    below = last_line(previous) + 1
    is_wide = below + 1 < statement.lineno and not (text.line(below) or text.line(below + 1))
    return is_wide and not is_definition


def _index_for_import(block: list[ast.stmt], name: str, text: Text) -> int:
    """The runtime imports torch, so it follows torch's own import and what prepares for that."""
    for index, statement in enumerate(block):
        if _imports_torch(statement) and not is_used(name, text.segment(statement)):
            while index + 1 < len(block) and _sorts_before_ours(block[index + 1], block[index]):
                index += 1
            return index + 1
        if is_used(name, text.segment(statement)):
            break
    return int(ast.get_docstring(ast.Module(block, [])) is not None)


def is_late_after(above: list[ast.stmt]) -> bool:
    """Whether ruff would report an import that follows these top-level statements."""
    has_docstring = ast.get_docstring(ast.Module(above, [])) is not None
    return not all(map(_may_precede_imports, above[has_docstring:]))


def _may_precede_imports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Import | ast.ImportFrom | ast.If | ast.Try | ast.With):
        return True
    return re.match(r"__\w+__\b|os\.environ|sys\.path", ast.unparse(statement)) is not None


def _imports_torch(statement: ast.stmt) -> bool:
    return any(_package(found).startswith("torch") for found in imports_on_load([statement]))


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
