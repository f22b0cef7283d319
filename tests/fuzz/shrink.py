"""Makes a failing program smaller, by deleting statements, calls and the caller's actions."""

import ast
import copy
from collections.abc import Callable, Iterator

from fuzz.rehearsal import is_sound


def shrink(source: str, still_fails: Callable[[str], bool]) -> str:
    tree, position = ast.parse(source), 0
    # One pass: each try costs a compilation, and a second pass seldom finds more.
    while position < len(cuts := list(_cuts(tree))):
        items, index, replacement = cuts[position]
        before = copy.copy(items)
        items[index : index + 1] = replacement
        candidate = ast.unparse(tree) + "\n"
        if _loads(candidate) and still_fails(candidate):
            source = candidate
        else:
            items[:] = before
            position += 1
    return source


def _cuts(tree: ast.Module) -> Iterator[tuple[list, int, list]]:
    """Each is a list, an index, and what to put there. Uses come before definitions."""
    lists = [node for node in tree.body if isinstance(getattr(node, "value", None), ast.List)]
    definitions = tree.body[: tree.body.index(lists[0])]
    for listed in lists:
        for index in range(len(listed.value.elts)):
            yield listed.value.elts, index, []
    for node in reversed(definitions):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield from _statement_cuts(node.body)
    for index in reversed(range(len(definitions))):
        yield tree.body, index, []


def _statement_cuts(block: list[ast.stmt]) -> Iterator[tuple[list, int, list]]:
    for index, statement in reversed(list(enumerate(block))):
        if not isinstance(statement, ast.FunctionDef | ast.Return):
            yield block, index, []
        for inner in filter(None, (getattr(statement, part, None) for part in ("body", "orelse"))):
            if not isinstance(statement, ast.FunctionDef):
                yield block, index, inner
            yield from _statement_cuts(inner)


def _loads(source: str) -> bool:
    try:
        return is_sound(source)
    except Exception:  # A cut can leave an empty block, or take a name that loading needs.
        return False
