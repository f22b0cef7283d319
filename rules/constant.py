"""Python numbers that pass through a tensor stay known while the graph is traced.

They may then be used as sizes and dimensions.

Before:

    axes = torch.arange(2, x.dim()).tolist()
    y = x.sum(axes)

After:

    axes = _rt.ahead(torch.arange(2, x.dim())).tolist()
    y = x.sum(axes)
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import BreakKind, Code, Fix, MayBeTensor, Pattern, Rule, Site, Template

from .shared import lift, names, never_compiled, scalars, values


def is_break(site: Site[ast.Call]) -> bool:
    if not scalars.reads_tensor(site):
        return False
    return values.is_constant_tensor(site, site.callee(site.node).inputs[0])


def may_be_break(call: ast.Call, may_be_tensor: MayBeTensor) -> bool:
    return all(map(may_be_tensor, call.args[:1]))


def range_of(site: Site[Any]) -> list[ast.expr]:
    match site.node:
        case ast.Call(ast.Attribute(ast.Call(maker, bounds, []), "tolist")):
            is_range = site.resolve(maker) == "torch.arange" and all(map(_is_integer, bounds))
            return bounds if is_range else []
    return []


def _is_integer(expr: ast.expr) -> bool:
    match expr:
        case ast.Constant(int()) | ast.Attribute(attr="ndim") | ast.Call(ast.Name("len")):
            return True
        case ast.Call(ast.Attribute(attr="dim" | "size")):
            return True
        case ast.Subscript(ast.Attribute(attr="shape")):
            return True
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return _is_integer(left) and _is_integer(right)
    return False


def is_a_range(site: Site[Any]) -> str | None:
    if not range_of(site):
        return "the plain form is for `arange` of integers"
    return names.hidden_builtin(site, "list", "range")


def plain_replacement(site: Site[Any]) -> Fix:
    code = Code("list(range({bounds}))", bounds=Code.join(", ", range_of(site)))
    return Fix(code, caveats=["gives an empty list where `arange` would reject its bounds"])


RULE = Rule(
    name="constant",
    message="these numbers pass through a tensor, and can remain constants",
    breaks=BreakKind.SCALAR,
    pattern=Pattern(
        "{tensor}.{method}({*args})",
        "int({tensor})",
        method=["item", "tolist"],
        when=[is_break, lift.is_pending],
    ),
    screen=may_be_break,
    never_compiled=[never_compiled.in_constructor, never_compiled.in_setup_code],
    replacement=Template("{rt}.ahead({tensor}).{method}({*args})", "int({rt}.ahead({tensor}))"),
    advice="keep the numbers in a Python list, and make the tensor from that where it is needed",
    plain_conditions=[is_a_range],
    plain_replacement=plain_replacement,
    priority=1,
)
