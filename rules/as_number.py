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
from transpile.analysis.forms import terms_of
from transpile.analysis.kinds import Kind
from transpile.analysis.lifts import callee_of
from transpile.analysis.naming import SIZE_NAME
from transpile.analysis.syntax import indices_of, walk
from transpile.rule import Code, Fix, Reason, Rule, Site

from . import _lift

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
    if callee.name in known.CLAMPS:
        bounds = [bound for bound in callee.inputs[1:] if ast.unparse(bound) != "None"]
        is_mixed = Kind.STATIC in map(facts.kinds.of, bounds)
        return [bound for bound in bounds if not _is_given_size(facts, bound)] if is_mixed else []
    names = known.NUMBER_KEYWORDS.get(callee.name, ())
    positional = callee.inputs[: len(callee.inputs) - len(call.keywords)]
    found = positional[known.NUMBER_POSITIONS.get(callee.name, len(positional)) :]
    return found + [keyword.value for keyword in call.keywords if keyword.arg in names]


def _is_given_size(facts: FunctionFacts, bound: ast.expr) -> bool:
    """Tables of heights and widths are often declared as tensors and passed as lists."""
    names = [node for node in walk(bound) if isinstance(node, ast.Name)]
    is_size = bool(names) and all(SIZE_NAME.search(name.id) for name in names)
    calls = (part for part in facts.forms.history(bound, terms_of) if isinstance(part, ast.Call))
    computed = (call for call in calls if callee_of(facts.scope, call).full_name not in _WALKERS)
    is_computed = Kind.TENSOR in map(facts.kinds.of, computed)
    return is_size and not is_computed and not facts.scope.was_traced


def indexes_a_tensor(site: Site[Any]) -> str | None:
    is_lookup = isinstance(site.node, ast.Subscript)
    history = site._facts.forms.history(site.node.value) if is_lookup else ()
    if any(isinstance(expr, ast.List | ast.Tuple | ast.ListComp | ast.Dict) for expr in history):
        return Reason(
            "the tensor indexes a Python container", "stack the items into a tensor, and index that"
        )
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
    conditions=[indexes_a_tensor],
    replacement=_lift.replacement,
    advice="compute with the tensor itself, as in `torch.where(mask, t, x)` or `x + t * y`",
    plain_conditions=[is_a_power],
    plain_replacement=plain_replacement,
)
