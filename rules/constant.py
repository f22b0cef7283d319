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

from transpile.analysis.constructs import scalar_reads
from transpile.analysis.constructs.uses import End
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.lift_calls import callee_of, keyword_of
from transpile.analysis.python.syntax import path_of
from transpile.rule import Code, Fix, Rule, Site

from . import _lift, _names

_SHAPES = re.compile(r"(^|_)(shapes?|sizes|grid)($|_)")
_AS_SIZES = {End.SIZE, End.SLICE, End.LOOP}


def is_break(facts: FunctionFacts, node: ast.expr) -> bool:
    is_set_up = facts.scope.function.name == "__init__" and not facts.scope.was_traced
    if not isinstance(node, ast.Call) or is_set_up:
        return False
    callee = callee_of(facts.scope, node)
    if callee.full_name in ("torch.tensor", "torch.as_tensor"):
        return bool(node.args) and holds_sizes(facts, node)
    reads = callee.name in ("int", "item", "tolist") and scalar_reads.reads_tensor(facts, node)
    return reads and facts.forms.is_constant_tensor(callee.inputs[0])


def holds_sizes(facts: FunctionFacts, call: ast.Call) -> bool:
    """Whether the tensor is made of sizes, and its elements may be used as sizes again."""
    dtype = keyword_of(call, "dtype")
    if dtype and not re.search("int|long", ast.unparse(dtype)):
        return False
    if not facts.forms.holds_sizes(call.args[0]):
        return False
    ends = {use.end for use in scalar_reads.uses_of(facts, call)}
    names = [path_of(target) or "" for target in facts.kinds.chains.targets_of(call)]
    return bool(ends & _AS_SIZES) or (any(map(_SHAPES.search, names)) and is_handed_on(facts, call))


def is_handed_on(facts: FunctionFacts, value: ast.expr) -> bool:
    """Whether the variable that gets `value` is returned, or passed to a submodule."""
    chains = facts.kinds.chains
    reads = (read for target in chains.targets_of(value) for read in chains.reads_of(target))
    return any(
        isinstance(node, ast.Return)
        or (isinstance(node, ast.Call) and (path_of(node.func) or "").startswith("self."))
        for read in reads
        for node in chains.ancestors(read)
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
    return _names.hidden_builtin(site, "list", "range")


def plain_replacement(site: Site[Any]) -> Fix:
    code = Code("list(range({bounds}))", bounds=Code.join(", ", range_of(site)))
    return Fix(code, caveats=["gives an empty list where `arange` would reject its bounds"])


RULE = Rule(
    name="constant",
    message="numbers that pass through a tensor can stay known",
    node=ast.Call,
    pattern=_lift.pattern(is_break),
    replacement=_lift.replacement,
    advice="keep the numbers in a Python list, and make the tensor from that where it is needed",
    plain_conditions=[is_a_range],
    plain_replacement=plain_replacement,
    priority=1,
)
