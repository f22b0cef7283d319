"""The forms that need nothing but torch, and what is visibly too unsafe for them."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from transpile.analysis import effects
from transpile.analysis import vocabulary as known
from transpile.analysis.kinds import Kind
from transpile.analysis.syntax import called_name, walk
from transpile.rule import Code, Site

from ._tests import depends_on_tensor, is_negation, links_of, operands_of

SELECT_CAVEATS = [
    "assumes a condition with one element, and arms that are tensors of one shape and dtype, "
    "have no side effects, cannot fail and keep gradients finite"
]
GUARD_CAVEATS = [
    "raises RuntimeError with a fixed message, does not hold back later operations, "
    "and may abort the process or ruin the CUDA context"
]
ValuesOf = Callable[[Site[Any]], tuple[ast.expr, ast.expr] | None]


def torch_name(site: Site[Any]) -> str:
    scope = site._facts.scope
    return next((name for name in scope.module.torch_names if not scope.binds(name)), "")


def test_is_plain(site: Site[Any], test: ast.expr | None = None) -> str | None:
    if not torch_name(site):
        return "the name `torch` is not available here"
    operands = operands_of(test or site.node.test)
    if not all(map(site.is_tensor, operands)):
        return "the condition mixes Python values with tensors"
    return next(filter(None, (_hazard(site, later, False) for later in operands[1:])), None)


def conditions(values_of: ValuesOf) -> list[Callable[[Site[Any]], str | None]]:
    """The plain conditions of a rule whose sites `values_of` reduces to two expressions."""

    def values_are_plain(site: Site[Any]) -> str | None:
        values = values_of(site)
        if values is None:
            return "the plain form needs one expression in each arm"
        if any(isinstance(value, ast.Tuple | ast.List | ast.Dict) for value in values):
            return "the plain form selects one tensor"
        if _reshapers(site, values[0]) != _reshapers(site, values[1]):
            return "the arms may differ in shape or dtype"
        return _hazard(site, values[0], True) or _hazard(site, values[1], True)

    return [values_are_plain]


def _hazard(site: Site[Any], expr: ast.expr, is_differentiated: bool) -> str | None:
    if effects.changes_state([expr], site._facts.scope):
        return "running both sides would repeat a side effect"
    for node in walk(expr):
        name = called_name(node) if isinstance(node, ast.Call) else ""
        operator = getattr(node, "op", None) if _has_variable_right_side(node) else None
        is_lookup = isinstance(node, ast.Subscript) and _is_computed_index(site, node.slice)
        if any(word in name.lower() for word in ("drop", "batch_norm", "batchnorm")):
            return f"`{name}` may draw random numbers or update state on the side not taken"
        if is_lookup or name in known.CAN_FAIL or isinstance(operator, ast.FloorDiv | ast.Mod):
            return "the side not taken could fail on its values"
        if is_differentiated and (name in known.STEEP or _is_steep(node, operator)):
            return "the arm not taken could put NaN into gradients"
    return None


def _has_variable_right_side(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and not isinstance(node.right, ast.Constant)


def _is_steep(node: ast.AST, operator: ast.operator | None) -> bool:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
        return not (isinstance(node.right, ast.Constant) and isinstance(node.right.value, int))
    return isinstance(operator, ast.Div)


def _is_computed_index(site: Site[Any], index: ast.expr) -> bool:
    names = (node for node in walk(index, stop=ast.Slice) if isinstance(node, ast.Name | ast.Call))
    return any(site._facts.kinds.of(name) is not Kind.STATIC for name in names)


def _reshapers(site: Site[Any], expr: ast.expr) -> list[str]:
    """The steps that visibly decide the shape or dtype of `expr`."""
    match expr:
        case ast.Call(args=[_, _, otherwise]) if site.resolve(expr.func) == "torch.where":
            return _reshapers(site, otherwise)
        case ast.BinOp(left, _, right):  # broadcasting favours the side that was reduced less
            sides = [side for side in (left, right) if not isinstance(side, ast.Constant)]
            return min((_reshapers(site, side) for side in sides), key=len, default=[])
        case ast.UnaryOp(_, operand):
            return _reshapers(site, operand)
        case ast.Subscript(value, ast.Slice() | ast.Tuple() as index):
            return [ast.dump(index), *_reshapers(site, value)]
        case ast.Call(callee, args, keywords):
            is_method = isinstance(callee, ast.Attribute) and not site.resolve(callee)
            inputs = [getattr(callee, "value", callee), *args] if is_method else args
            steps = _reshapers(site, inputs[0]) if inputs else []
            if (name := called_name(expr)) in known.RESHAPING:
                options = " ".join(map(ast.dump, [*inputs[1:], *keywords]))
                return [*steps, ("reduce" if name in known.REDUCTIONS else name) + options]
            return steps
    return []


def where(site: Site[Any], test: ast.expr, then: ast.expr, otherwise: ast.expr | str) -> Code:
    arguments = Code.join(", ", [mask(site, test), then, otherwise])
    return Code("{torch}.where({arguments})", torch=torch_name(site), arguments=arguments)


def assert_async(site: Site[Any], test: ast.expr, holds: bool, message: ast.expr | None) -> Code:
    """Fails unless the truth of `test` is `holds`."""
    text = message.value if isinstance(message, ast.Constant) else None
    # Inductor pastes the message into C++ source.
    is_safe = isinstance(text, str) and text.isascii() and text.isprintable()
    if not is_safe or set('"\\') & set(str(text)):
        text = f"a check failed in {site._facts.scope.function.name}"
    if not holds and isinstance(test, ast.UnaryOp) and is_negation(test):
        test, holds = test.operand, True
    ok = mask(site, test) if holds else Code("~{bad}", bad=_operand(site, test))
    template = '{torch}._assert_async({ok}, "{text}")'
    return Code(template, torch=torch_name(site), ok=ok, text=str(text))


def mask(site: Site[Any], test: ast.expr) -> Code:
    """A boolean tensor with the truth of `test`."""
    if isinstance(test, ast.BoolOp):
        symbol = " & " if isinstance(test.op, ast.And) else " | "
        return Code.join(symbol, [_operand(site, value) for value in test.values])
    if isinstance(test, ast.UnaryOp) and is_negation(test):
        return Code("~{operand}", operand=_operand(site, test.operand))
    if isinstance(test, ast.Compare) and len(test.ops) > 1:
        return Code.join(" & ", [Code("({link})", link=link) for link in links_of(test)])
    is_boolean = isinstance(test, ast.Compare) or (
        isinstance(test, ast.Call) and called_name(test) in known.TRUTH_METHODS
    )
    return Code("{test}" if is_boolean else "{test}.bool()", test=test)


def _operand(site: Site[Any], test: ast.expr) -> Code:
    is_rebuilt = isinstance(test, ast.BoolOp) or len(getattr(test, "ops", ())) > 1
    return Code("({mask})", mask=mask(site, test)) if is_rebuilt else mask(site, test)


def split_static(site: Site[Any], test: ast.expr) -> tuple[list[ast.expr], ast.expr]:
    """The static conditions that lead an `and`, and the rest of it."""
    if not (isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)):
        return [], test
    count = next(i for i, value in enumerate(test.values) if depends_on_tensor(site, value))
    rest = test.values[count:]
    return test.values[:count], rest[0] if len(rest) == 1 else ast.BoolOp(ast.And(), rest)


def under(static: list[ast.expr], statement: Code) -> Code:
    if not static:
        return statement
    return Code("if {test}:\n    {statement}", test=Code.join(" and ", static), statement=statement)
