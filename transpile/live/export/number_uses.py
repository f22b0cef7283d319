"""Reads from the source what the model does with the text of a number.

Text is followed through local variables, to callers and into the helpers of the same file. Any
use but a message counts as one that the program depends on.
"""

from __future__ import annotations

import ast
import itertools
import linecache
from collections.abc import Sequence
from types import CodeType

from transpile.analysis.python.syntax import called_name
from transpile.live.breaks import Place
from transpile.live.export.parsed_modules import SHOWS, ParsedModule, parsed
from transpile.live.files import is_installed, package_of

_COLLECTS = "add", "append", "extend", "insert"
_LOOKS_UP = "endswith", "get", "getattr", "hasattr", "startswith"


def is_only_shown(code: CodeType, stack: Sequence[Place]) -> bool:
    """`stack` is the model's running line, which is in `code`, and then its callers."""
    if not linecache.getlines(code.co_filename):  # as under `python -c`
        return any(map(SHOWS.fullmatch, set(code.co_names) - {"log", "range"}))
    is_in_library = True
    for file, line in stack:  # as in a logger's handler
        if is_in_library and parsed(file).shows_at(line):
            return True
        is_in_library &= is_installed(file) and package_of(file) != package_of(stack[-1][0])
    for file, line in stack:
        flow, parts = _Flow(module := parsed(file)), module.parts_at(line)
        parts = list(filter(_formats, parts)) or parts
        if not (parts and all(map(flow.is_harmless, parts))):
            return False
        if flow.is_raised and any(map(_uses_exception, stack)):
            return False
        if not flow.is_returned:
            return True
    return False


def is_looked_up(stack: Sequence[Place]) -> bool:
    """Whether text that is made at the first line is seen to become a key, or to be compared."""
    for depth, (file, line) in enumerate(stack):
        module = parsed(file)
        inside = [node for part in module.parts_at(line) for node in ast.walk(part)]
        texts = [one for one in inside if (isinstance(one, ast.Call) if depth else _is_text(one))]
        is_returned = False
        for text in texts:  # It grows by the variables that they are stored in.
            for child, parent in itertools.pairwise((text, *module.ancestors(text))):
                if _looks_up(parent, child):
                    return True
                texts += [one for one in _reads_after(module, parent, child) if one not in texts]
                if isinstance(parent, ast.stmt):
                    is_returned |= isinstance(parent, ast.Return) and child is text
                    break
                if isinstance(parent, ast.Call) and not _is_text(parent):
                    break
        if not is_returned:
            break
    return False


def _looks_up(parent: ast.AST, child: ast.AST) -> bool:
    if isinstance(parent, ast.Subscript):
        return child is parent.slice and isinstance(parent.ctx, ast.Load)
    return isinstance(parent, ast.Compare | ast.Match) or called_name(parent) in _LOOKS_UP


def _reads_after(module: ParsedModule, parent: ast.AST, child: ast.AST) -> list[ast.Name]:
    """Of the variable or the parameter that `parent` binds `child` to."""
    match parent:
        case ast.Assign([ast.Name(name)]):
            return _reads_of(module.function_around(parent) or parent, name)
        case ast.Call(function, args) if child in args:
            at = args.index(child) + isinstance(function, ast.Attribute)
            bound = ((one, one.args.args[at : at + 1]) for one in module.helpers_for(parent))
            return [read for one, names in bound for n in names for read in _reads_of(one, n.arg)]
    return []


def _uses_exception(place: Place) -> bool:
    """Whether a handler around that line does more with its exception than to show it."""
    module = parsed(place[0])
    blocks = (one for part in module.parts_at(place[1]) for one in module.ancestors(part))
    handlers = (handler for one in blocks if isinstance(one, ast.Try) for handler in one.handlers)
    flow = _Flow(module)
    is_harmless = all(flow.has_harmless_reads(one, one.name) for one in handlers if one.name)
    return flow.is_returned or not is_harmless


class _Flow:
    def __init__(self, module: ParsedModule) -> None:
        self._module = module
        self._seen: set[tuple[ast.AST, str]] = set()
        self.is_raised = self.is_returned = False

    def is_harmless(self, part: ast.AST) -> bool:
        """Whether it cannot matter if the value of `part` is wrong."""
        if any(map(_has_effect, ast.walk(part))):
            return False
        match self._module.parents[part]:
            case ast.Raise():
                self.is_raised = True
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
            self.has_harmless_reads(helper, node.arg)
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
        return self.has_harmless_reads(function, target.id)

    def has_harmless_reads(self, function: ast.AST, name: str) -> bool:
        if (function, name) in self._seen:
            return True
        self._seen.add((function, name))
        reads = _reads_of(function, name)
        return all(self.is_harmless(self._module.part_around(read)) for read in reads)


def _reads_of(function: ast.AST, name: str) -> list[ast.Name]:
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
    return [node for node in names if node.id == name and isinstance(node.ctx, ast.Load)]


def _formats(expr: ast.expr) -> bool:
    return any(map(_is_text, ast.walk(expr)))


def _is_text(node: ast.AST) -> bool:
    is_made = isinstance(node, ast.JoinedStr) or isinstance(getattr(node, "op", None), ast.Mod)
    return is_made or called_name(node) in ("format", "repr", "str")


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
