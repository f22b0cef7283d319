"""Code that a test such as `torch.compiler.is_compiling()` keeps away from the compiler."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    Function,
    always_leaves,
    called_name,
    names_read,
    walk,
)

# Libraries wrap torch's test, to work with several of its versions or to cover export too.
_IS_COMPILING = re.compile(r"_?is_((torch_?)?(dynamo_?)?compiling|tracing)")
_FLAG = re.compile("compil|tracing")
_HAS_TORCH = re.compile(r"_?((is_)?torch_available|has_torch)", re.IGNORECASE)
_OTHER_TRACER = re.compile(r"torch\.(.*\.)?_?is_(in_onnx_export|scripting|tracing)")


def truth_when_compiled(test: ast.expr, scope: Scope) -> bool | None:
    """The truth of `test` while Dynamo traces, if that is settled before it asks any tensor."""
    match test:
        case ast.Name(name) | ast.Call(ast.Name(name), []) if _HAS_TORCH.fullmatch(name):
            return scope.evidence.guess(lambda: name not in scope.locals) or None
        case ast.Call(callee) if "is_" in called_name(test):
            if _OTHER_TRACER.fullmatch(full_name := scope.resolve(callee)):
                return False
            if not _IS_COMPILING.fullmatch(called_name(test)):
                return None
            # Of another library's function, the name is only a guess.
            return full_name.startswith("torch.") or scope.evidence.guess(lambda: True)
        case ast.Name(name) if _FLAG.search(name):
            return _truth_of_flag(name, scope)
        case ast.Constant(0):
            return False
        case ast.UnaryOp(ast.Not(), operand):
            truth = truth_when_compiled(operand, scope)
            return None if truth is None else not truth
        case ast.BoolOp(operator, operands):
            for operand in operands:
                if (truth := truth_when_compiled(operand, scope)) is isinstance(operator, ast.Or):
                    return truth
                if truth is None and not _is_static(operand):
                    break
    return None


def _truth_of_flag(name: str, scope: Scope) -> bool | None:
    """For `compiling = is_compiling()`, where nothing else assigns the variable."""
    home = scope.home_of(name)
    if not (home and (store := home.only_assignment(name))):
        return None
    is_circular = any(map(_FLAG.search, names_read(store.value) & home.locals))
    return None if is_circular else truth_when_compiled(store.value, home)


def _is_static(test: ast.expr) -> bool:
    match test:
        case ast.Compare(_, [ast.Is() | ast.IsNot()]) | ast.Call(ast.Name("isinstance")):
            return True
        case ast.Name(name) | ast.Attribute(attr=name):
            return not _FLAG.search(name)  # Nearly always a setting, in this company.
    return False


def eager_only_parts(node: ast.AST, scope: Scope) -> Sequence[ast.AST]:
    """The test of an `if` that is settled in that way, and the code that is then never traced."""
    if not isinstance(node, ast.If | ast.IfExp):
        return []
    truth = truth_when_compiled(node.test, scope)
    if truth is None:
        return []
    if isinstance(node, ast.IfExp):
        return [node.test, node.orelse if truth else node.body]
    taken, other = (node.body, node.orelse) if truth else (node.orelse, node.body)
    return [node.test, *other, *(scope.statements_after(node) if always_leaves(taken) else ())]


def eager_only_nodes(scope: Scope) -> set[ast.AST]:
    """All of that in a function. Nested functions count, since a repair may move code into one."""
    found = set[ast.AST]()
    for node in scope.nodes:
        if isinstance(node, Function):
            found |= eager_only_nodes(Scope(node, scope.module, outer=scope))
        elif parts := eager_only_parts(node, scope):
            found.update(walk(parts[1:]))  # The test itself is traced.
    return found
