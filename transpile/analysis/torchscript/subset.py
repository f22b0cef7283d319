"""Which functions TorchScript is sure to reject. Any other may be scripted by someone.

An omission here costs a repair. A wrong entry would let `fix` break a user's `torch.jit.script`.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from transpile.analysis.python.imports import Imports
from transpile.analysis.python.syntax import (
    TRY_STATEMENTS,
    Function,
    parameters_of,
    path_of,
    walk,
)

_SYNTAX = (
    *TRY_STATEMENTS,
    *(ast.AsyncFunctionDef, ast.ClassDef, ast.FunctionDef, ast.Global, ast.Import, ast.ImportFrom),
    *(ast.Lambda, ast.Match, ast.NamedExpr, ast.Nonlocal, ast.Set, ast.SetComp),
    *(ast.Yield, ast.YieldFrom),
)
_TYPES = re.compile(r"\b(Callable|Collection|Iterable|Literal|Mapping|Sequence|ndarray)\b|\.\.\.")
_CALLEES = re.compile(
    r"(copy|cv2|functools|inspect|itertools|logging|numpy|os|PIL|random|re|scipy|time)\..*"
    r"|torch\.([fi]info|from_numpy|distributions\..*)"
)
_BUILTINS = {"callable", "filter", "iter", "map", "next", "super", "tuple"}


def rejects_text(function: Function) -> bool:
    """Whether the signature or the syntax rules it out, even in code that never runs."""
    args = function.args
    if args.vararg or args.kwarg or any(args.kw_defaults):
        return True
    annotations = [function.returns, *(arg.annotation for arg in parameters_of(function))]
    if any(annotation and _TYPES.search(ast.unparse(annotation)) for annotation in annotations):
        return True
    return any(map(_is_unsupported, walk(function.body)))


def _is_unsupported(node: ast.AST) -> bool:
    match node:
        case ast.comprehension(ifs=[_, *_]) | ast.keyword(arg=None):
            return True
        case ast.For(orelse=[_, *_]) | ast.While(orelse=[_, *_]):
            return True
        case ast.FormattedValue(_, conversion, format_spec):
            return conversion != -1 or format_spec is not None
    return isinstance(node, _SYNTAX)


def rejects_call(call: ast.Call, imports: Imports) -> bool:
    """For a callee that the module does not define."""
    if full_name := imports.resolve(call.func):
        return _CALLEES.fullmatch(full_name) is not None
    return path_of(call.func) in _BUILTINS


def compiled_calls(block: Sequence[ast.stmt]) -> Iterator[ast.Call]:
    """The calls that are surely compiled. TorchScript skips an arm if it can decide the test."""
    for statement in block:
        if isinstance(statement, ast.If) and _may_be_decided(statement.test):
            if any(isinstance(node, ast.Raise | ast.Return) for node in walk(statement)):
                return
        elif isinstance(statement, ast.If | ast.For | ast.While):
            yield from compiled_calls(statement.body)
            yield from compiled_calls(statement.orelse)
        elif not isinstance(statement, ast.Assert | ast.Raise | ast.With):
            nodes = walk(statement, stop=ast.IfExp | ast.BoolOp)
            yield from (node for node in nodes if isinstance(node, ast.Call))


def _may_be_decided(test: ast.expr) -> bool:
    """Types, constants and `is_scripting()` are known when it compiles. Comparisons are not."""
    match test:
        case ast.BoolOp(_, parts):
            return any(map(_may_be_decided, parts))
        case ast.UnaryOp(_, operand):
            return _may_be_decided(operand)
        case ast.Compare(_, [operator, *_]):
            return isinstance(operator, ast.Is | ast.IsNot)
    return True
