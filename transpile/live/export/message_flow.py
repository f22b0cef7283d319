"""Whether the text that a line makes can only end up in a message.

What a statement computes is followed through local variables, to callers and into the helpers of
the same file. Any other use counts as one that the program depends on.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator, Sequence

from transpile.analysis.python.syntax import called_name
from transpile.live.breaks import Place

_SHOWS = re.compile(
    r"(\w+_)?(p?print|log|debug|info|warn|warning|error|critical|exception)(_\w+)?"
    r"|_check\w*|add_text|annotate|display|range|range_push|record_function|write"
    r"|set_(description|postfix)(_str)?"
)
_COLLECTS = "add", "append", "extend", "insert"
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


def is_only_shown(stack: Sequence[Place]) -> bool:
    """`stack` is the model's running line, and then its callers."""
    lines = [(_parsed("".join(linecache.getlines(file))), line) for file, line in stack]
    if any(module.shows_at(line) for module, line in lines):  # as under a logger's handler
        return True
    for module, line in lines:
        flow, parts = _Flow(module), module.parts_at(line)
        if not (parts and all(map(flow.is_harmless, parts))):
            return False
        if not flow.is_returned:
            return True
    return False


class _Module:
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
        return bool(_SHOWS.fullmatch(called_name(call))) and not self.helpers_for(call)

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

    def part_around(self, expr: ast.expr) -> ast.AST:
        chain = (expr, *self.ancestors(expr))
        return next(one for one in chain if isinstance(self.parents[one], ast.stmt | ast.withitem))


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> _Module:
    try:
        return _Module(ast.parse(source))
    except SyntaxError:  # the file has changed since it was imported
        return _Module(ast.parse(""))


class _Flow:
    def __init__(self, module: _Module) -> None:
        self._module = module
        self._seen: set[tuple[ast.AST, str]] = set()
        self.is_returned = False

    def is_harmless(self, part: ast.AST) -> bool:
        """Whether it cannot matter if the value of `part` is wrong."""
        if any(isinstance(node, ast.NamedExpr) for node in ast.walk(part)):
            return False
        match self._module.parents[part]:
            case ast.Raise():
                return True
            case ast.Assert(test, message):  # one that fails ends the export, as `raise` does
                return part is message or not _may_format(test)
            case ast.Return():
                self.is_returned = True
                return True
            case ast.Assign(targets, value) if value is part:
                return all(map(self._is_harmless_variable, targets))
            case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, value) if value is part:
                return self._is_harmless_variable(target)
            case ast.Expr(ast.Call() as call) | ast.withitem(ast.Call() as call, None):
                return self._is_harmless_call(call)
            case ast.AnnAssign(_, annotation):
                return part is annotation
        return False

    def _is_harmless_call(self, call: ast.Call) -> bool:
        """Its result is dropped."""
        if self._module.shows(call):
            return True
        if isinstance(call.func, ast.Attribute) and call.func.attr in _COLLECTS:
            return self._is_harmless_variable(call.func.value)
        helpers = self._module.helpers_for(call)
        was_returned = self.is_returned
        is_harmless = all(
            self._has_harmless_reads(helper, node.arg)
            for helper in helpers
            for node in ast.walk(helper.args)
            if isinstance(node, ast.arg) and node.arg != "self"
        )
        self.is_returned = was_returned
        return bool(helpers) and is_harmless

    def _is_harmless_variable(self, target: ast.expr) -> bool:
        functions = (one for one in self._module.ancestors(target) if isinstance(one, _FUNCTIONS))
        if not isinstance(target, ast.Name) or not (function := next(functions, None)):
            return False
        is_written = not isinstance(self._module.parents[target], ast.Assign | ast.AnnAssign)
        if not _is_local(function, target.id) or (is_written and not _is_new(function, target.id)):
            return False
        return self._has_harmless_reads(function, target.id)

    def _has_harmless_reads(self, function: ast.AST, name: str) -> bool:
        if (function, name) in self._seen:
            return True
        self._seen.add((function, name))
        names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
        reads = [node for node in names if node.id == name and isinstance(node.ctx, ast.Load)]
        return all(self.is_harmless(self._module.part_around(read)) for read in reads)


def _may_format(expr: ast.expr) -> bool:
    return any(isinstance(node, ast.JoinedStr | ast.Call | ast.Mod) for node in ast.walk(expr))


def _is_local(function: ast.AST, name: str) -> bool:
    declarations = (one for one in ast.walk(function) if isinstance(one, ast.Global | ast.Nonlocal))
    return not any(name in one.names for one in declarations)


def _is_new(function: ast.AST, name: str) -> bool:
    """Whether the function starts it as a list, a set or text, so that nothing else holds it."""
    literals = ast.Constant, ast.JoinedStr, ast.List, ast.ListComp, ast.Set
    assignments = (one for one in ast.walk(function) if isinstance(one, ast.Assign))
    values = [one.value for one in assignments if name in map(ast.unparse, one.targets)]
    return bool(values) and all(isinstance(value, literals) for value in values)
