"""Code that a test of `torch.compiler.is_compiling()` keeps away from the compiler."""

from __future__ import annotations

import ast

from transpile.analysis.scope import Scope

_IS_COMPILING = {
    "torch._dynamo.is_compiling",
    "torch.compiler.is_compiling",
    "torch.compiler.is_dynamo_compiling",
}


def truth_when_compiled(test: ast.expr, scope: Scope) -> bool | None:
    """The truth of `test` while Dynamo traces, if its first operand settles that."""
    match test:
        case ast.Call(callee) if scope.resolve(callee) in _IS_COMPILING:
            return True
        case ast.UnaryOp(ast.Not(), operand):
            truth = truth_when_compiled(operand, scope)
            return None if truth is None else not truth
        case ast.BoolOp(operator, [first, *_]):
            truth = truth_when_compiled(first, scope)
            return truth if truth is isinstance(operator, ast.Or) else None
    return None


def eager_only_parts(node: ast.AST, scope: Scope) -> list[ast.AST]:
    """The test of an `if` that is settled in that way, and the arm that is never traced."""
    if not isinstance(node, ast.If | ast.IfExp):
        return []
    truth = truth_when_compiled(node.test, scope)
    if truth is None:
        return []
    arm = node.orelse if truth else node.body
    return [node.test, *(arm if isinstance(arm, list) else [arm])]
