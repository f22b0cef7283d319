"""A tensor that stands where a number is expected stays in the graph.

torch reads such a tensor's value out of sight: as a fill value, as `alpha=` or `value=`, as one of
two bounds, in `pow(t, n)`, and as an index that has no dimensions.

Before:

    y = x.new_full((4,), x.min() - 1)
    z = x[x.argmax()]

After:

    y = _rt.lift(x).new_full((4,), x.min() - 1)
    z = _rt.lift(x)[x.argmax()]
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import (
    BreakKind,
    Code,
    Fix,
    Kind,
    MayBeTensor,
    Pattern,
    Reason,
    Rule,
    Site,
    Template,
    syntax,
)

from .shared import lift, never_compiled, rows, values

# The inputs that must be numbers. Dynamo itself has `add_`, `addcdiv_` and `addcmul_` take tensors.
POSITIONS = {"full": 1, "full_like": 1, "nan_to_num": 1, "new_full": 2, "pad": 3}
KEYWORDS = {
    **dict.fromkeys(["add", "sub", "sub_", "index_add", "index_add_"], ("alpha",)),
    **dict.fromkeys(["addcdiv", "addcmul", "pad"], ("value",)),
    **dict.fromkeys(["full", "full_like", "new_full"], ("fill_value",)),
    **dict.fromkeys(["nan_to_num", "nan_to_num_"], ("nan", "neginf", "posinf")),
}
CLAMPS = {"clamp", "clamp_", "clip", "clip_"}
METHODS = {*POSITIONS, *KEYWORDS, *CLAMPS}
_CLAMP_KEYWORDS = {None, "input", "max", "min", "out"}
_ITERATORS = {"enumerate", "reversed", "zip"}


def is_break(site: Site[Any]) -> bool:
    if isinstance(site.node, ast.Call):
        return any(map(site.is_tensor, numbers(site)))
    table, indices = site.node.value, syntax.indices_of(site.node)
    return (
        isinstance(site.node.ctx, ast.Load)
        and any(is_position(site, table, index) for index in indices)
        and site.kind(table) is not Kind.STATIC
        and not values.is_in_arm(site)  # There, the runtime sees to every lookup.
    )


def may_be_break(node: ast.Call | ast.Subscript, may_be_tensor: MayBeTensor) -> bool:
    if isinstance(node, ast.Subscript):
        return rows.may_index_by_tensor(node, may_be_tensor)
    name = syntax.called_name(node)
    if name not in KEYWORDS:
        return any(map(may_be_tensor, syntax.arguments_of(node)))
    # As a method, it has one argument fewer.
    given = node.args[max(POSITIONS[name] - 1, name == "full") :] if name in POSITIONS else []
    named = [keyword.value for keyword in node.keywords if keyword.arg in KEYWORDS[name]]
    return any(map(may_be_tensor, given + named))


def is_position(site: Site[Any], table: ast.expr, index: ast.expr) -> bool:
    has_tensor = site.is_tensor(index) or site.is_tensor(table)
    if not has_tensor or site.kind(index) is Kind.STATIC or site.is_mask(index):
        return False
    is_0d = site.is_tensor(index) and site.has_no_dimensions(index)
    return is_0d or rows.may_be_one_position(site, index)


def numbers(site: Site[ast.Call]) -> list[ast.expr]:
    """The arguments that must be numbers."""
    call, callee = site.node, site.callee(site.node)
    if callee.full_name == "pow":
        return call.args if len(call.args) == 2 else []
    if not callee.is_torch or site.kind(call) is Kind.STATIC:
        return []
    if callee.full_name == "torch.full" and site.guess(is_filled_by_dynamo):
        return []
    if callee.name in CLAMPS:
        if any(keyword.arg not in _CLAMP_KEYWORDS for keyword in call.keywords):
            return []  # the method of some other class
        bounds = [bound for bound in callee.inputs[1:] if ast.unparse(bound) != "None"]
        is_mixed = Kind.STATIC in map(site.kind, bounds)
        return [each for each in bounds if is_mixed and not site.at(each).guess(is_given_size)]
    positional = callee.inputs[: len(callee.inputs) - len(call.keywords)]
    named = [word.value for word in call.keywords if word.arg in KEYWORDS.get(callee.name, ())]
    return positional[POSITIONS.get(callee.name, len(positional)) :] + named


def is_filled_by_dynamo(site: Site[ast.Call]) -> bool:
    """It takes any tensor but an `nn.Parameter`, which an attribute may hold.

    Without a `dtype`, it turns integers into floats.
    """
    fill = syntax.keyword_of(site.node, "fill_value") or next(iter(site.node.args[1:]), None)
    has_dtype = syntax.keyword_of(site.node, "dtype") is not None
    return fill is not None and has_dtype and not values.may_be_attribute(site, fill)


def is_given_size(site: Site[ast.expr]) -> bool:
    """Tables of heights and widths are often declared as tensors and passed as lists."""
    if not values.is_named_as_size(site.node):
        return False
    calls = (
        part for part in site.sources(site.node, syntax.terms_of) if isinstance(part, ast.Call)
    )
    return not any(site.is_tensor(c) and site.callee(c).full_name not in _ITERATORS for c in calls)


def indexes_a_tensor(site: Site[Any]) -> str | None:
    sources = site.sources(site.node.value) if isinstance(site.node, ast.Subscript) else ()
    if any(isinstance(expr, ast.List | ast.Tuple | ast.ListComp | ast.Dict) for expr in sources):
        return Reason(
            "the tensor indexes a Python container", "stack the items into a tensor, and index that"
        )
    return None


def index_is_not_shown(site: Site[Any]) -> str | None:
    """As in `{f"best_{i}": scores[i]}`, where the text takes it out of the graph anyway."""
    if not isinstance(site.node, ast.Subscript) or hasattr(site.statement, "body"):
        return None
    parts = syntax.walk(site.statement, stop=ast.Lambda)
    shown = {syntax.path_of(part.value) for part in parts if isinstance(part, ast.FormattedValue)}
    if shown.intersection(filter(None, map(syntax.path_of, syntax.indices_of(site.node)))):
        return Reason("the index also becomes text", "build the text outside the compiled code")
    return None


def is_a_power(site: Site[Any]) -> str | None:
    is_power = isinstance(site.node, ast.Call) and site.resolve(site.node.func) == "pow"
    return None if is_power else "the plain form is for `pow(t, n)`"


def plain_replacement(site: Site[ast.Call]) -> Fix:
    base, exponent = site.node.args
    return Fix(Code("{base} ** {exponent}", base=base, exponent=exponent))


RULE = Rule(
    name="as-number",
    message="this tensor, used as a Python scalar, can stay in the graph",
    breaks=BreakKind.SCALAR,
    pattern=Pattern(
        "{table}[{index}]",
        "{tensor}.{method}({*args})",
        "{function}({*args})",
        method=METHODS,
        function=["pow", *(f"torch.*{name}" for name in METHODS)],
        when=[is_break, lift.is_pending],
    ),
    screen=may_be_break,
    heuristics=[indexes_a_tensor, index_is_not_shown],
    never_compiled=[never_compiled.in_setup_code],
    replacement=Template(
        "{rt}.lift({table})[{index}]",
        "{rt}.lift({tensor}).{method}({*args})",
        "{rt}.lift({function})({*args})",
    ),
    plain_conditions=[is_a_power],
    plain_replacement=plain_replacement,
    advice="compute with the tensor itself, as in `torch.where(mask, t, x)` or `x + t * y`",
)
