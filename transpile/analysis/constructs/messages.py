"""Calls that write a message, and the arguments that read or format values for it."""

from __future__ import annotations

import ast
import re

from transpile.analysis import marks
from transpile.analysis import vocabulary as known
from transpile.analysis.python.lift_calls import callee_of
from transpile.analysis.python.reaching_definitions import DefUseChains
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import called_name, path_of, walk

LOGGER_METHODS = (
    "debug",
    "info",
    "warn",
    "warning",
    "error",
    "critical",
    "fatal",
    "exception",
    "log",
)
_LOGGER_METHOD = re.compile(f"({'|'.join(LOGGER_METHODS)})(_once|_advice)?")
_LOGGER_NAME = re.compile(r"(\w*_)?(log|logger|logging)", re.I)
_FORMATTERS = {"ascii", "bool", "float", "format", "int", "join", "repr", "round", "str"}


def writes_message(call: ast.Call, scope: Scope) -> bool:
    """Whether `call` looks like `print`, `warnings.warn` or a logger's method."""
    if scope.called(call) in {"print", "warnings.warn"} or marks.has(call, marks.Mark.MESSAGE):
        return True
    if not isinstance(call.func, ast.Attribute) or not has_logger_method(call):
        return False
    receiver = path_of(call.func.value) or ""
    is_named_so = _LOGGER_NAME.fullmatch(receiver.rpartition(".")[2])
    return bool(is_named_so) or scope.module.is_logger(call.func.value)


def has_logger_method(call: ast.Call) -> bool:
    return bool(_LOGGER_METHOD.fullmatch(called_name(call)))


def is_in_message(node: ast.AST, scope: Scope, def_use: DefUseChains) -> bool:
    """Whether `node` is part of a log line or an exception, which are built outside the graph."""
    for parent in def_use.ancestors(node):
        blocks = (getattr(parent, field, None) for field in ("body", "orelse"))
        if isinstance(parent, ast.If) and any(
            block and node in block and isinstance(block[-1], ast.Raise) for block in blocks
        ):
            return True
        if isinstance(parent, ast.Raise) or getattr(parent, "msg", None) is node:
            return True
        if isinstance(parent, ast.Call) and (
            writes_message(parent, scope) or scope.runtime_function(parent.func) == "defer"
        ):
            return True
        if scope.runtime_function(def_use.arms.get(parent)) in ("guard", "holds", "late"):
            return True
        callee = callee_of(scope, parent).full_name
        if isinstance(node, ast.Lambda) and callee.startswith("torch._check"):
            return True
        node = parent
    return False


def needs_values(expr: ast.expr) -> bool:
    """Whether `expr` builds text or Python numbers, which takes the values of its inputs."""
    for node in walk(expr):
        match node:
            case ast.FormattedValue() | ast.BinOp(ast.Constant(str()), ast.Mod()):
                return True
            case ast.Call() if called_name(node) in _FORMATTERS | known.SCALAR_READS:
                return True
    return False
