"""The size of a result depends on the values in a tensor, and a graph needs to know its sizes.

Stays:

    y = x.nonzero()

So do `argwhere`, `bincount`, `pack_padded_sequence`, `torch.where` with one argument,
`repeat_interleave` by a tensor, `one_hot` without `num_classes`, and a comprehension that filters
by a tensor.
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.constructs.expert_iterations import hits_of
from transpile.analysis.constructs.experts import expert_loops, operation, searched
from transpile.analysis.python.syntax import Comprehension
from transpile.analysis.tensors.inference import Kind
from transpile.rule import Reason, Rule, Site

from . import _explain, _tests

_POSITIONS = (
    "keep the mask and compute with `torch.where(mask, a, b)`, or fix the size with "
    "`torch.nonzero_static(mask, size=n)`"
)
_ADVICE = {
    "argwhere": _POSITIONS,
    "bincount": "count into a tensor of known length, with `index_add` or `scatter_add`",
    "nonzero": _POSITIONS,
    "one_hot": "pass `num_classes`",
    "pack_padded_sequence": "run on the padded batch, and mask the steps past each length",
    "repeat_interleave": "pass `output_size`, the sum of the repeats, if the shapes give it",
    "where": _POSITIONS,
}


def has_unknown_size(site: Site[ast.Call]) -> bool:
    call, scope = site.node, site._facts.scope
    name, operands = operation(call, scope)
    if name not in _ADVICE:
        return False
    named = {keyword.arg: keyword.value for keyword in call.keywords}
    if not site.resolve(call.func).startswith("torch."):
        is_method = name not in {"one_hot", "pack_padded_sequence", "where"}
        if not (is_method and isinstance(call.func, ast.Attribute)):
            return False
        is_lifted = operands[0] is not call.func.value
        if is_lifted or site._facts.kinds.of(operands[0]) is Kind.STATIC:
            return False
    if name == "repeat_interleave":
        repeats = named.get("repeats") or next(reversed(operands[:2]), None)
        return "output_size" not in named and repeats is not None and site.is_tensor(repeats)
    if name == "one_hot":
        return len(operands) == 1 and not named
    return name != "where" or searched(call, scope) is not None


def belongs_to_an_expert_loop(site: Site[ast.Call]) -> bool:
    scope = site._facts.scope
    around = {site.node, *scope.ancestors(site.node)}
    return any(
        site.node in loop.selections or ((hits := hits_of(loop, scope)) and hits.node in around)
        for loop in expert_loops(site._facts)
    )


def pattern(site: Site[Any]) -> bool:
    if isinstance(site.node, Comprehension):
        tests = (test for loop in site.node.generators for test in loop.ifs)
        return any(_tests.depends_on_tensor(site, t) for t in tests) and _explain.is_traced(site)
    is_break = has_unknown_size(site) and _explain.is_traced(site)
    return is_break and not belongs_to_an_expert_loop(site)


def reason(site: Site[Any]) -> str:
    if isinstance(site.node, Comprehension):
        return Reason(
            "the number of items depends on the data",
            "keep every item, and blank the unwanted ones with `torch.where`",
        )
    name, _ = operation(site.node, site._facts.scope)
    return Reason(f"the size of what `{name}` gives depends on the data", _ADVICE[name])


RULE = Rule(
    name="data-size",
    message="a size depends on the data",
    node=(ast.Call, ast.DictComp, ast.GeneratorExp, ast.ListComp, ast.SetComp),
    pattern=pattern,
    conditions=[reason],
    priority=-100,
    advice="compute on the full size and mask the result, or state the size",
)
