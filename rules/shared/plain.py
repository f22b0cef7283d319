"""The forms that need nothing but torch, and what is visibly too unsafe for them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

from transpile.analysis import marks
from transpile.analysis import vocabulary as known
from transpile.analysis.constructs import plain_forms
from transpile.analysis.marks import Mark
from transpile.analysis.python import side_effects
from transpile.analysis.python.aliasing import method_write
from transpile.analysis.python.syntax import called_name, is_negation, operands_of, walk
from transpile.rule import Code, Condition, Site, truth

from .names import hidden_torch

SELECT_CAVEATS = [
    "assumes a condition with one element, and arms that are tensors of one shape and dtype, "
    "have no side effects, cannot fail and keep gradients finite"
]
GUARD_CAVEATS = [
    "raises RuntimeError with a fixed message, does not hold back later operations, "
    "and may abort the process or ruin the CUDA context"
]
ValuesOf = Callable[[Site[Any]], tuple[ast.expr, ast.expr] | None]


def test_is_plain(site: Site[Any], test: ast.expr | None = None) -> str | None:
    if reason := hidden_torch(site):
        return reason
    operands = operands_of(test or site.node.test)
    if not all(map(site.is_tensor, operands)):
        return "the condition mixes Python values with tensors"
    if any(marks.has(operand, Mark.ONE_OF_SEVERAL) for operand in operands):
        return "the report does not show which parts of the condition are tensors"
    return plain_forms.failure(site.facts, operands[1:])


def arms_are_plain(values_of: ValuesOf) -> Condition:
    """The plain condition of a rule whose sites `values_of` reduces to two expressions."""

    def values_are_plain(site: Site[Any]) -> str | None:
        values = values_of(site)
        if values is None:
            return "the plain form needs one expression in each arm"
        return plain_forms.obstacle(site.facts, site.node, *values) or _copy_shows(site, values)

    return values_are_plain


def _copy_shows(site: Site[Any], values: Sequence[ast.expr]) -> str | None:
    """An attribute outlives the call, and only the runtime can hand back the original."""
    scope, shared = site.facts.scope, set[str]().union(*map(side_effects.may_alias, values))
    stores = side_effects.assigned_values(walk(site.statement))
    if shared and (name := method_write(shared.union(path for path, _ in stores), scope)):
        return f"`torch.where` would give a copy, and `{name}` is written in place later"
    return None


def where(site: Site[Any], test: ast.expr, then: ast.expr, otherwise: ast.expr | str) -> Code:
    arguments = Code.join(", ", [mask(site, test), then, otherwise])
    return Code("{torch}.where({arguments})", torch=site.torch, arguments=arguments)


def assert_async(site: Site[Any], test: ast.expr, holds: bool, message: ast.expr | None) -> Code:
    """Fails unless the truth of `test` is `holds`."""
    text = message.value if isinstance(message, ast.Constant) else None
    # Inductor pastes the message into C++ source.
    is_safe = isinstance(text, str) and text.isascii() and text.isprintable()
    if not is_safe or set('"\\') & set(str(text)):
        text = f"a check failed in {site.function.name}"
    if not holds and isinstance(test, ast.UnaryOp) and is_negation(test):
        test, holds = test.operand, True
    ok = mask(site, test) if holds else Code("~{bad}", bad=_operand(site, test))
    template = '{torch}._assert_async({ok}, "{text}")'
    return Code(template, torch=site.torch, ok=ok, text=str(text))


def mask(site: Site[Any], test: ast.expr) -> Code:
    """A boolean tensor with the truth of `test`."""
    if isinstance(test, ast.BoolOp):
        symbol = " & " if isinstance(test.op, ast.And) else " | "
        return Code.join(symbol, [_operand(site, value) for value in test.values])
    if isinstance(test, ast.UnaryOp) and is_negation(test):
        return Code("~{operand}", operand=_operand(site, test.operand))
    if isinstance(test, ast.Compare) and len(test.ops) > 1:
        links = [
            _as_tensor(site, test, link) or Code("({a})", a=link) for link in truth.links_of(test)
        ]
        return Code.join(" & ", links)
    is_boolean = isinstance(test, ast.Compare) or (
        isinstance(test, ast.Call) and called_name(test) in known.TRUTH_METHODS
    )
    value = _as_tensor(site, test, test) or test
    return Code("{test}" if is_boolean else "{test}.bool()", test=value)


def _as_tensor(site: Site[Any], test: ast.expr, value: ast.expr | Code) -> Code | None:
    """What only a run showed to be a tensor may be a Python number for another caller."""
    if not any(marks.has(node, Mark.TENSOR) for node in walk(test, stop=ast.Call)):
        return None
    return Code("{torch}.as_tensor({value})", torch=site.torch, value=value)


def _operand(site: Site[Any], test: ast.expr) -> Code:
    is_rebuilt = isinstance(test, ast.BoolOp) or len(getattr(test, "ops", ())) > 1
    return Code("({mask})", mask=mask(site, test)) if is_rebuilt else mask(site, test)
