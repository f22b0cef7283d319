"""What visibly stops two expressions from both being run and passed to a bare `torch.where`."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python import side_effects
from transpile.analysis.python.syntax import (
    Definition,
    called_name,
    defaults_of,
    names_read,
    path_of,
    statements_in,
    walk,
)

Shapes = set[tuple[str, ...]]
"""The ways in which an expression may get its shape and dtype, each as a series of steps."""
_NO_TENSOR = "no tensor"
_MOST_STEPS_BACK = 8


def obstacle(facts: FunctionFacts, site: ast.AST, first: ast.expr, second: ast.expr) -> str | None:
    line = getattr(site, "lineno", 0)
    shapes = [_shapes(facts, value, line, _MOST_STEPS_BACK) for value in (first, second)]
    if any(_NO_TENSOR in steps for side in shapes for steps in side):
        return "the plain form needs a tensor in each arm"
    for value, other in ((first, second), (second, first)):
        own = [value, *_own_producers(facts, value, names_read(other), line)]
        if reason := failure(facts, [value]) or failure(facts, own[1:], in_arm=False):
            return reason
        if any(map(_is_steep, walk(own))):
            return "the arm not taken could put NaN into gradients"
    return None if shapes[0] & shapes[1] else "the arms may differ in shape or dtype"


def failure(facts: FunctionFacts, parts: Sequence[ast.expr], in_arm: bool = True) -> str | None:
    """Why `parts` must not run for nothing. What is not `in_arm` ran anyway, but may be empty."""
    if in_arm and side_effects.changes_state(parts, facts.scope):
        return "running both sides would repeat a side effect"
    for node in walk(parts):
        name = called_name(node) if in_arm else ""
        if any(word in name.lower() for word in ("drop", "batch_norm", "batchnorm")):
            return f"`{name}` may draw random numbers or update state on the side not taken"
        divides = in_arm and isinstance(_by_variable(node), ast.FloorDiv | ast.Mod)
        looks_up = isinstance(node, ast.Subscript) and _is_computed(facts, node.slice)
        if divides or looks_up or name in known.CAN_FAIL:
            return "the side not taken could fail on its values"
    return None


def _by_variable(node: ast.AST) -> ast.operator | None:
    is_variable = isinstance(node, ast.BinOp) and not isinstance(node.right, ast.Constant)
    return getattr(node, "op", None) if is_variable else None


def _is_computed(facts: FunctionFacts, index: ast.expr) -> bool:
    parts = (node for node in walk(index, stop=ast.Slice) if isinstance(node, ast.Name | ast.Call))
    return any(facts.kinds.of(part) is not Kind.STATIC for part in parts)


def _is_steep(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
        return not (isinstance(node.right, ast.Constant) and isinstance(node.right.value, int))
    return called_name(node) in known.STEEP or isinstance(_by_variable(node), ast.Div)


def _definition(facts: FunctionFacts, name: str, line: int) -> ast.expr | None:
    """The value last assigned to `name` above `line`, or its default."""
    function = facts.scope.function
    earlier = (n for n in statements_in(function.body, Definition) if (n.end_lineno or 0) < line)
    defaults = [value for arg, value in defaults_of(function).items() if arg.arg == name]
    values = defaults + side_effects.values_of(name, earlier)
    return values[-1] if values else None


def _own_producers(
    facts: FunctionFacts, value: ast.expr, shared: set[str], line: int
) -> Iterator[ast.expr]:
    """The definitions of the names that only this arm reads, and of those that they read."""
    seen = shared | names_read(value)
    for name in names_read(value) - shared:
        if definition := _definition(facts, name, line):
            yield definition
            yield from _own_producers(facts, definition, seen, definition.lineno)


def _shapes(facts: FunctionFacts, expr: ast.expr, line: int, budget: int) -> Shapes:
    def of(part: ast.expr) -> Shapes:
        return _shapes(facts, part, line, budget)

    def then(part: ast.expr | None, step: str) -> Shapes:
        before = of(part) if part else {()}
        return {(*(name for name in steps if name != _NO_TENSOR), step) for steps in before}

    match expr:
        case ast.Name() | ast.Attribute() if not facts.scope.resolve(expr):
            definition = _definition(facts, path_of(expr) or "", line) if budget else None
            if definition:
                return _shapes(facts, definition, definition.lineno, budget - 1)
            return {(_NO_TENSOR,) if facts.kinds.of(expr) is Kind.STATIC else ()}
        case ast.BinOp(left, ast.MatMult()):
            return then(left, "@")
        case ast.BinOp(left, _, right):
            # Broadcasting gives the shape of the side that is neither a number nor reduced to one.
            either = of(left) | of(right)
            tensors = {steps for steps in either if _NO_TENSOR not in steps}
            return {steps for steps in tensors if steps[-1:] != ("reduce",)} or tensors or either
        case ast.UnaryOp(ast.USub() | ast.UAdd() | ast.Invert(), operand):
            return of(operand)
        case ast.Compare(left):
            return then(left, "bool")
        case ast.Subscript(value, index):
            is_slice = isinstance(index, ast.Slice | ast.Tuple)
            return then(value, ast.dump(index) if is_slice else "item")
        case ast.Call(callee, args, keywords) if facts.kinds.of(expr) is not Kind.STATIC:
            full_name, name = facts.scope.resolve(callee), called_name(expr)
            if full_name and "." not in full_name and facts.kinds.of(expr) is not Kind.TENSOR:
                return {(_NO_TENSOR,)}
            is_known = facts.kinds.of(expr) is Kind.TENSOR
            is_method = isinstance(callee, ast.Attribute) and is_known and not full_name
            inputs = [getattr(callee, "value", callee), *args] if is_method else args
            if name in known.TAKE_NO_TENSOR_FIRST:
                return {(" ".join(map(ast.dump, [*args, *keywords])),)}
            if name in known.KEEP_SHAPE and inputs:
                return of(inputs[-1 if name == "where" else 0])
            options = "".join(map(ast.dump, [*inputs[1:], *keywords]))
            step = ("reduce" if name in known.REDUCTIONS else name) + options
            return then(inputs[0] if inputs else None, step if is_known else "call")
    return {(_NO_TENSOR,)}
