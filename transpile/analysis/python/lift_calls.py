"""Reads an operation the same way whether or not a rule has put `lift` or `ahead` around a part."""

from __future__ import annotations

import ast
from typing import NamedTuple

from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import arguments_of

WRAPPERS = "ahead", "lift"
"""The runtime's functions that give their argument back."""


def unlifted(scope: Scope, expr: ast.expr) -> ast.expr:
    """`x`, for `x`, `lift(x)` and `ahead(x)`."""
    if isinstance(expr, ast.Call) and expr.args and scope.runtime_function(expr) in WRAPPERS:
        return unlifted(scope, expr.args[0])
    return expr


def subject_of(scope: Scope, operation: ast.AST) -> ast.expr | None:
    """What `lift` goes around: the receiver, the function, or what is indexed or searched."""
    match operation:
        case ast.Call(ast.Attribute(receiver) as callee) if not scope.resolve(callee):
            return receiver
        case ast.Call(callee):
            return callee
        case ast.Subscript(value) | ast.Attribute(value):
            return value
        case ast.Compare(_, [ast.In() | ast.NotIn()], [container]):
            return container
    return None


def is_lifted(scope: Scope, operation: ast.AST) -> bool:
    return scope.runtime_function(subject_of(scope, operation)) == "lift"


class Callee(NamedTuple):
    name: str
    """`sum`, for `x.sum()`, `torch.sum(x)` and `sum(x)`."""
    full_name: str
    """Empty unless it is an import or a builtin."""
    receiver: ast.expr | None
    inputs: list[ast.expr]
    """The receiver, if there is one, and then the arguments."""

    @property
    def is_torch(self) -> bool:
        """Whether it is one of torch's functions, or else may be a tensor's method."""
        return self.full_name.startswith("torch.") or self.receiver is not None

    @property
    def torch_name(self) -> str:
        return self.name if self.is_torch else ""


_NO_CALL = Callee("", "", None, [])


def callee_of(scope: Scope, node: ast.AST) -> Callee:
    """Every field is empty if `node` is no call."""
    return scope.once(_read_callee, node) if isinstance(node, ast.Call) else _NO_CALL


def _read_callee(scope: Scope, call: ast.Call) -> Callee:
    function = unlifted(scope, call.func)
    full_name, receiver = scope.resolve(function), None
    if isinstance(function, ast.Attribute) and not full_name:
        owner = unlifted(scope, function.value)
        receiver = None if isinstance(owner, ast.Name) and owner.id == "self" else owner
    name = full_name.rpartition(".")[2] or getattr(function, "attr", getattr(function, "id", ""))
    given = (unlifted(scope, argument) for argument in arguments_of(call))
    return Callee(name, full_name, receiver, [*filter(None, [receiver]), *given])


def items_of(sequence: ast.AST) -> list[ast.expr]:
    """What a list, a tuple or a generator that is written out holds."""
    if isinstance(sequence, ast.ListComp | ast.GeneratorExp):
        return [sequence.elt]
    return sequence.elts if isinstance(sequence, ast.List | ast.Tuple) else []
