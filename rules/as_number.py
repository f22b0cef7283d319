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

from transpile.analysis import vocabulary as known
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.heuristics.naming import SIZE_NAME
from transpile.analysis.python.lift_calls import callee_of, keyword_of
from transpile.analysis.python.side_effects import may_alias
from transpile.analysis.python.syntax import indices_of, path_of, walk
from transpile.analysis.tensors.inference import Kind
from transpile.analysis.tensors.masks import terms_of
from transpile.rule import Code, Fix, Reason, Rule, Site

from . import _lift

_CLAMP_KEYWORDS = {None, "input", "max", "min", "out"}
_WALKERS = {"enumerate", "reversed", "zip"}


def is_break(facts: FunctionFacts, node: ast.expr) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.ctx, ast.Load) and has_computed_index(facts, node)
    return isinstance(node, ast.Call) and Kind.TENSOR in map(facts.kinds.of, numbers(facts, node))


def has_computed_index(facts: FunctionFacts, lookup: ast.Subscript) -> bool:
    if not any(is_position(facts, lookup.value, index) for index in indices_of(lookup)):
        return False
    chains = facts.kinds.chains
    # Inside an arm, the runtime sees to every lookup.
    is_in_arm = any(node in chains.arms for node in chains.ancestors(lookup))
    return not is_in_arm and facts.kinds.of(lookup.value) is not Kind.STATIC


def is_position(facts: FunctionFacts, table: ast.expr, index: ast.expr) -> bool:
    kind, ranks = facts.kinds.of(index), facts.ranks
    if kind is Kind.STATIC or facts.forms.is_mask(index):
        return False
    if kind is Kind.TENSOR and ranks.has_no_dimensions(index):
        return True
    return Kind.TENSOR in (kind, facts.kinds.of(table)) and ranks.may_be_one_position(index)


def numbers(facts: FunctionFacts, call: ast.Call) -> list[ast.expr]:
    """The arguments that must be numbers."""
    callee = callee_of(facts.scope, call)
    if callee.full_name == "pow":
        return call.args if len(call.args) == 2 else []
    if not callee.is_torch or facts.kinds.of(call) is Kind.STATIC:
        return []
    if callee.full_name == "torch.full" and _is_filled_by_dynamo(facts, call):
        return []
    if callee.name in known.CLAMPS:
        if any(keyword.arg not in _CLAMP_KEYWORDS for keyword in call.keywords):
            return []  # the method of some other class
        bounds = [bound for bound in callee.inputs[1:] if ast.unparse(bound) != "None"]
        is_mixed = Kind.STATIC in map(facts.kinds.of, bounds)
        return [bound for bound in bounds if not _is_given_size(facts, bound)] if is_mixed else []
    names = known.NUMBER_KEYWORDS.get(callee.name, ())
    positional = callee.inputs[: len(callee.inputs) - len(call.keywords)]
    found = positional[known.NUMBER_POSITIONS.get(callee.name, len(positional)) :]
    return found + [keyword.value for keyword in call.keywords if keyword.arg in names]


def _is_filled_by_dynamo(facts: FunctionFacts, call: ast.Call) -> bool:
    """It takes any tensor but an `nn.Parameter`, which an attribute may hold.

    Without a `dtype`, it turns integers into floats.
    """
    fill = keyword_of(call, "fill_value") or next(iter(call.args[1:]), None)
    if not (fill and keyword_of(call, "dtype")) or facts.scope.was_traced:
        return False
    values = facts.kinds.chains.origins(fill) or [fill]
    return not any("." in path for each in values for path in may_alias(each))


def _is_given_size(facts: FunctionFacts, bound: ast.expr) -> bool:
    """Tables of heights and widths are often declared as tensors and passed as lists."""
    names = [node for node in walk(bound) if isinstance(node, ast.Name)]
    if facts.scope.was_traced or not (names and all(SIZE_NAME.search(n.id) for n in names)):
        return False
    calls = (part for part in facts.forms.history(bound, terms_of) if isinstance(part, ast.Call))
    computed = (call for call in calls if callee_of(facts.scope, call).full_name not in _WALKERS)
    return Kind.TENSOR not in map(facts.kinds.of, computed)


def indexes_a_tensor(site: Site[Any]) -> str | None:
    is_lookup = isinstance(site.node, ast.Subscript)
    history = site._facts.forms.history(site.node.value) if is_lookup else ()
    if any(isinstance(expr, ast.List | ast.Tuple | ast.ListComp | ast.Dict) for expr in history):
        return Reason(
            "the tensor indexes a Python container", "stack the items into a tensor, and index that"
        )
    return None


def index_is_not_shown(site: Site[Any]) -> str | None:
    """As in `{f"best_{i}": scores[i]}`, where the text takes it out of the graph anyway."""
    scope = site._facts.scope
    if not isinstance(site.node, ast.Subscript) or scope.was_traced:
        return None
    parts = walk(scope.statement_of(site.node), stop=ast.Lambda)
    shown = {path_of(part.value) for part in parts if isinstance(part, ast.FormattedValue)}
    is_simple = not hasattr(scope.statement_of(site.node), "body")
    if is_simple and shown.intersection(filter(None, map(path_of, indices_of(site.node)))):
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
    message="a tensor that stands for a number can stay in the graph",
    node=(ast.Call, ast.Subscript),
    pattern=_lift.pattern(is_break),
    conditions=[indexes_a_tensor, index_is_not_shown],
    replacement=_lift.replacement,
    advice="compute with the tensor itself, as in `torch.where(mask, t, x)` or `x + t * y`",
    plain_conditions=[is_a_power],
    plain_replacement=plain_replacement,
)
