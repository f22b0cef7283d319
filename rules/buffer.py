"""A buffer that is cast and assigned to its module again stays in the graph.

torch breaks where an `nn.Buffer` is assigned, and a cast with nothing to do returns that buffer.

Before:

    self.table = nn.Buffer(torch.ones(3))
    self.table = self.table.to(x.dtype)

After:

    _rt.lift(self).table = self.table.to(x.dtype)
"""

from __future__ import annotations

import ast

from transpile.analysis.facts import FunctionFacts
from transpile.analysis.lifts import callee_of
from transpile.analysis.syntax import path_of
from transpile.rule import Rule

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

    def cast_from(expr: ast.expr) -> list[ast.expr]:
        callee = callee_of(facts.scope, expr) if isinstance(expr, ast.Call) else None
        return callee.inputs[:1] if callee and callee.name in _CASTS else []

    buffers = facts.scope.class_facts.buffer_objects
    if not buffers or not isinstance(facts.scope.parents[node], ast.Assign):
        return False
    values = facts.kinds.chains.values_of(node)
    history = (expr for value in values for expr in facts.forms.history(value, cast_from))
    return path_of(node.value) == "self" and any(path_of(expr) in buffers for expr in history)


RULE = Rule(
    name="buffer",
    message="assigning a buffer can stay in the graph",
    node=ast.Name,
    pattern=_lift.pattern(is_break),
    replacement=_lift.replacement,
)
