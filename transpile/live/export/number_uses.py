"""Reads from the source what the model does with a number, where no symbol can notice.

Text is followed through local variables, to callers and into the helpers of the same file. Any
use but a message counts as one that the program depends on.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator, Sequence
from types import CodeType

from transpile.analysis.python.syntax import called_name, names_bound
from transpile.live.breaks import Place
from transpile.live.files import is_installed, package_of

_SHOWS = re.compile(
    r"(\w+_)?(p?print|log|debug|info|warn|warning|error|critical|exception)(_\w+)?"
    r"|_assert\w*|_check\w*|add_text|annotate|display|range|range_push|record_function"
    r"|set_(description|postfix)(_str)?"
)
_STREAMS = "stderr.write", "stdout.write", "tqdm.write"
_COLLECTS = "add", "append", "extend", "insert"
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


def is_only_shown(code: CodeType, stack: Sequence[Place]) -> bool:
    """`stack` is the model's running line, which is in `code`, and then its callers."""
    if not linecache.getlines(code.co_filename):  # as under `python -c`
        return any(map(_SHOWS.fullmatch, set(code.co_names) - {"log", "range"}))
    is_in_library = True
    for file, line in stack:  # as in a logger's handler
        if is_in_library and _parsed(file).shows_at(line):
            return True
        is_in_library &= is_installed(file) and package_of(file) != package_of(stack[-1][0])
    for file, line in stack:
        flow, parts = _Flow(module := _parsed(file)), module.parts_at(line)
        parts = list(filter(_formats, parts)) or parts
        if not (parts and all(map(flow.is_harmless, parts))):
            return False
        if not flow.is_returned:
            return True
    return False


def is_compared_by_identity(place: Place) -> bool:
    """Whether what `item` gives there meets `is True`, or a comparison of its `type`."""
    module = _parsed(place[0])
    parts = module.parts_at(place[1])
    uses = [node for part in parts for node in ast.walk(part) if called_name(node) == "item"]
    for statement in {module.parents[part] for part in parts}:
        names = set(names_bound(statement)) if isinstance(statement, ast.Assign) else set()
        inside = ast.walk(module.function_around(statement) or statement)
        uses += [node for node in inside if isinstance(node, ast.Name) and node.id in names]
    for use in uses:
        match parent := module.parents[use]:
            case ast.Compare(_, [ast.Is() | ast.IsNot()], [ast.Constant(bool())]):
                return True
            case ast.Call(ast.Name("type")) if isinstance(module.parents[parent], ast.Compare):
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
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(_STREAMS):
            return True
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

    def function_around(self, node: ast.AST) -> ast.AST | None:
        return next((one for one in self.ancestors(node) if isinstance(one, _FUNCTIONS)), None)

    def part_around(self, expr: ast.expr) -> ast.AST:
        chain = (expr, *self.ancestors(expr))
        return next(one for one in chain if isinstance(self.parents[one], ast.stmt | ast.withitem))


def _parsed(file: str) -> _Module:
    return _module_of("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=32)
def _module_of(source: str) -> _Module:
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
        if any(map(_has_effect, ast.walk(part))):
            return False
        match self._module.parents[part]:
            case ast.Raise():
                return True
            case ast.Assert(test, message):  # one that fails ends the export, as `raise` does
                return part is message or not _formats(test)
            case ast.Return():
                self.is_returned = True
                return True
            case ast.Assign([ast.Name("_")], ast.Call() as call):
                return self._is_harmless_call(call)
            case ast.Assign(targets, value) if value is part:
                return all(map(self._is_harmless_variable, targets))
            case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, value) if value is part:
                return self._is_harmless_variable(target)
            case ast.Expr(ast.Call() as call) | ast.withitem(ast.Call() as call):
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
        function = self._module.function_around(target)
        if not (function and isinstance(target, ast.Name)):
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


def _formats(expr: ast.expr) -> bool:
    return any(
        isinstance(node, ast.JoinedStr | ast.Mod) or called_name(node) in ("format", "repr", "str")
        for node in ast.walk(expr)
    )


def _has_effect(node: ast.AST) -> bool:
    """It binds a name, or writes to a tensor."""
    is_written = isinstance(node, ast.keyword) and node.arg == "out"
    return is_written or isinstance(node, ast.NamedExpr) or called_name(node).endswith("_")


def _is_local(function: ast.AST, name: str) -> bool:
    declarations = (one for one in ast.walk(function) if isinstance(one, ast.Global | ast.Nonlocal))
    return not any(name in one.names for one in declarations)


def _is_new(function: ast.AST, name: str) -> bool:
    """Whether the function starts it as a list, a set or text, so that nothing else holds it."""
    literals = ast.Constant, ast.JoinedStr, ast.List, ast.ListComp, ast.Set
    assignments = (one for one in ast.walk(function) if isinstance(one, ast.Assign))
    values = [one.value for one in assignments if name in map(ast.unparse, one.targets)]
    return bool(values) and all(isinstance(value, literals) for value in values)
