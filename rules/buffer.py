"""Assigning an `nn.Buffer` to its module stays in the graph.

It covers `self.table = self.table.to(x.dtype)`, since a cast with nothing to do returns the buffer.

Before:

    self.table = torch.nn.Buffer(x.float())

After:

    _rt.lift(self).table = torch.nn.Buffer(x.float())
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis import marks
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.lift_calls import callee_of
from transpile.analysis.python.syntax import path_of, walk
from transpile.analysis.vocabulary import makes_buffer
from transpile.rule import Reason, Rule, Site

from . import _lift

_CASTS = {
    "bfloat16",
    "contiguous",
    "cpu",
    "cuda",
    "double",
    "float",
    "half",
    "to",
    "type",
    "type_as",
}


def is_break(facts: FunctionFacts, node: ast.expr) -> bool:
    if not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)):
        return False
    if marks.has(node, marks.Mark.BUFFER):
        return True

    def cast_from(expr: ast.expr) -> list[ast.expr]:
        callee = callee_of(facts.scope, expr) if isinstance(expr, ast.Call) else None
        return callee.inputs[:1] if callee and callee.name in _CASTS else []

    def is_buffer(expr: ast.expr) -> bool:
        maker = facts.scope.resolve(expr.func) if isinstance(expr, ast.Call) else ""
        return makes_buffer(maker) or path_of(expr) in facts.scope.class_facts.buffer_objects

    if path_of(node.value) != "self" or not isinstance(facts.scope.parents[node], ast.Assign):
        return False
    values = facts.kinds.chains.values_of(node) if facts.may_be_compiled else []
    return any(any(map(is_buffer, facts.forms.history(value, cast_from))) for value in values)


def is_declared_elsewhere(site: Site[Any]) -> str | None:
    """Type checkers learn of an attribute from `self.name = ...`, and not through `lift`."""
    scope, store = site._facts.scope, _lift.operation_of(site)
    if scope.was_traced or not scope.owner:
        return None
    members = (member for node in scope.class_facts.nodes for member in node.body)
    others = [member for member in members if getattr(member, "name", "") != scope.function.name]
    for node in walk(others):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.Name(name, ast.Store()):
                if name == store.attr:
                    return None
            case ast.Constant(value) if value == store.attr:  # as in `register_buffer`
                return None
    if not any(getattr(member, "name", "") == "__init__" for member in others):
        return None  # A base class may assign it.
    return Reason(
        "this is the only assignment to the attribute, and type checkers would lose it",
        "assign the attribute in `__init__` too",
    )


RULE = Rule(
    name="buffer",
    message="assigning a buffer can stay in the graph",
    node=(ast.Name, ast.Attribute),
    pattern=_lift.pattern(is_break),
    conditions=[is_declared_elsewhere],
    replacement=_lift.replacement,
    advice="write into the buffer with `copy_`, or make it with `register_buffer`",
)
