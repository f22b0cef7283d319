"""Python numbers that pass through a tensor stay known while the graph is traced.

They may then be used as sizes and dimensions.

Before:

    axes = torch.arange(2, x.dim()).tolist()
    y = x.sum(axes)

After:

    axes = _rt.lift(torch.arange(2, x.dim())).tolist()
    y = x.sum(axes)

A tensor of shapes is marked where it is made, as in `_rt.lift(torch.tensor)(shapes)`.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from transpile.rule import Code, Fix, MayBeTensor, Pattern, Rule, Site, Template, syntax

from .shared import lift, names, never_compiled, scalars, values

_SHAPES = re.compile(r"(^|_)(shapes?|sizes|grid)($|_)")
_MAKERS = "torch.as_tensor", "torch.tensor"


def is_break(site: Site[ast.Call]) -> bool:
    callee = site.callee(site.node)
    if callee.full_name in _MAKERS:
        return bool(site.node.args) and holds_sizes(site)
    return scalars.reads_tensor(site) and values.is_constant_tensor(site, callee.inputs[0])


def may_be_break(call: ast.Call, may_be_tensor: MayBeTensor) -> bool:
    def may_vary(part: ast.expr) -> bool:
        return not isinstance(part, ast.Constant) and "config." not in (syntax.path_of(part) or "")

    is_conversion = syntax.called_name(call) == "int"
    return all(map(may_be_tensor if is_conversion else may_vary, call.args[:1]))


def holds_sizes(site: Site[ast.Call]) -> bool:
    """Whether the tensor is made of sizes, and its elements may be used as sizes again."""
    dtype = syntax.keyword_of(site.node, "dtype")
    if dtype and not re.search("int|long", ast.unparse(dtype)):
        return False
    if not values.holds_sizes(site, site.node.args[0]):
        return False
    is_named_so = any(_SHAPES.search(syntax.path_of(each) or "") for each in values.targets(site))
    return scalars.is_used_as_size(site) or (is_named_so and is_handed_on(site))


def is_handed_on(site: Site[ast.Call]) -> bool:
    """Whether the variable that gets the tensor is returned, or passed to a submodule."""
    return any(
        isinstance(node, ast.Return)
        or (isinstance(node, ast.Call) and (syntax.path_of(node.func) or "").startswith("self."))
        for node in values.users(site)
    )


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
    pattern=Pattern(
        "{tensor}.{method}({*args})",
        "{function}({*args})",
        method=["item", "tolist"],
        function=["int", *_MAKERS],
        when=[is_break, lift.is_pending],
    ),
    screen=may_be_break,
    never_compiled=[never_compiled.in_constructor, never_compiled.in_setup_code],
    replacement=Template("{rt}.lift({tensor}).{method}({*args})", "{rt}.lift({function})({*args})"),
    advice="keep the numbers in a Python list, and make the tensor from that where it is needed",
    plain_conditions=[is_a_range],
    plain_replacement=plain_replacement,
    priority=1,
)
