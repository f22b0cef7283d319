"""The syntax tree of a file of the model's, by line and by parent."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator

from transpile.analysis.python.syntax import called_name

SHOWS = re.compile(
    r"(\w+_)?(p?print|log|debug|info|warn|warning|error|critical|exception)(_\w+)?"
    r"|_assert\w*|_check\w*|add_text|annotate|display|range|range_push|record_function"
    r"|set_(description|postfix)(_str)?"
)
_STREAMS = "stderr.write", "stdout.write", "tqdm.write"
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


class ParsedModule:
    def __init__(self, tree: ast.Module) -> None:
        nodes = list(ast.walk(tree))
        self.parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self._functions = [node for node in nodes if isinstance(node, _FUNCTIONS)]
        self._parts = [node for node in nodes if isinstance(node, ast.expr) and self._is_part(node)]

    def parts_at(self, line: int) -> list[ast.expr]:
        """The whole expressions that statements evaluate there."""
        return [part for part in self._parts if part.lineno <= line <= (part.end_lineno or 0)]

    def helpers_for(self, call: ast.AST) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
        return [function for function in self._functions if function.name == called_name(call)]

    def shows(self, call: ast.AST) -> bool:
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(_STREAMS):
            return True
        return bool(SHOWS.fullmatch(called_name(call))) and not self.helpers_for(call)

    def shows_at(self, line: int) -> bool:
        parts = self.parts_at(line)
        are_dropped = all(isinstance(self.parents[part], ast.Expr) for part in parts)
        return bool(parts) and are_dropped and all(map(self.shows, parts))

    def _is_part(self, expr: ast.expr) -> bool:
        is_read = isinstance(getattr(expr, "ctx", ast.Load()), ast.Load)
        return is_read and isinstance(self.parents[expr], ast.stmt | ast.withitem)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def function_around(self, node: ast.AST) -> ast.AST | None:
        return next((one for one in self.ancestors(node) if isinstance(one, _FUNCTIONS)), None)

    def part_around(self, expr: ast.expr) -> ast.AST:
        chain = (expr, *self.ancestors(expr))
        return next(one for one in chain if isinstance(self.parents[one], ast.stmt | ast.withitem))


def parsed(file: str) -> ParsedModule:
    return _module_of("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=32)
def _module_of(source: str) -> ParsedModule:
    try:
        return ParsedModule(ast.parse(source))
    except SyntaxError:  # the file has changed since it was imported
        return ParsedModule(ast.parse(""))
