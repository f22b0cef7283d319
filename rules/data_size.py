"""The size of a result depends on the values in a tensor, and a graph needs to know its sizes.

Not repaired:

    y = torch.nn.functional.linear(x, self.weight).nonzero()

So do `argwhere`, `bincount`, `torch.where` with one argument, `repeat_interleave` by a tensor,
`one_hot` without `num_classes`, and a comprehension that filters by a tensor. `ahead` repairs all
of these unless the values come from a layer or a random draw. It cannot repair
`pack_padded_sequence`.
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import BreakKind, Kind, MayBeTensor, Reason, Rule, Site, syntax

from .shared import experts, explanations, never_compiled

_POSITIONS = (
    "keep the mask and compute with `torch.where(mask, a, b)`, or fix the size with "
    "`torch.nonzero_static(mask, size=n)`"
)
_FUNCTIONS = {"one_hot", "pack_padded_sequence", "where"}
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
    call, callee = site.node, site.callee(site.node)
    if callee.name not in _ADVICE or not callee.is_torch:
        return False
    if callee.receiver:
        is_lifted = callee.receiver is not getattr(call.func, "value", None)
        if callee.name in _FUNCTIONS or is_lifted or site.kind(callee.receiver) is Kind.STATIC:
            return False
    operands = callee.inputs[: len(callee.inputs) - len(call.keywords)]
    if callee.name == "repeat_interleave":
        repeats = syntax.keyword_of(call, "repeats") or next(reversed(operands[:2]), None)
        is_sized = syntax.keyword_of(call, "output_size") is not None
        return not is_sized and repeats is not None and site.is_tensor(repeats)
    return callee.name not in ("one_hot", "where") or has_one_argument(call)


def has_one_argument(call: ast.Call) -> bool:
    return len(call.args) == 1 and not call.keywords


def may_be_break(node: ast.Call | syntax.Comprehension, may_be_tensor: MayBeTensor) -> bool:
    if not isinstance(node, ast.Call):
        return any(may_be_tensor(test) for loop in node.generators for test in loop.ifs)
    return syntax.called_name(node) not in ("one_hot", "where") or has_one_argument(node)


def belongs_to_an_expert_loop(site: Site[ast.Call]) -> bool:
    around = {site.node, *site.ancestors()}
    return any(
        site.node in loop.selections or ((hits := experts.hits(site, loop)) and hits.node in around)
        for loop in experts.loops(site)
    )


def pattern(site: Site[Any]) -> bool:
    if isinstance(site.node, syntax.Comprehension):
        tests = (test for loop in site.node.generators for test in loop.ifs)
        return any(map(site.depends_on_tensor, tests)) and explanations.is_traced(site)
    is_break = has_unknown_size(site) and explanations.is_traced(site)
    return is_break and not belongs_to_an_expert_loop(site)


def reason(site: Site[Any]) -> str:
    if isinstance(site.node, syntax.Comprehension):
        return Reason(
            "the number of items depends on the data",
            "keep every item, and blank the unwanted ones with `torch.where`",
        )
    name = site.callee(site.node).name
    return Reason(f"the size of what `{name}` gives depends on the data", _ADVICE[name])


RULE = Rule(
    name="data-size",
    message="a size depends on the data",
    breaks=BreakKind.SIZE,
    always_breaks=True,
    node=(ast.Call, ast.DictComp, ast.GeneratorExp, ast.ListComp, ast.SetComp),
    calls=[glob for name in _ADVICE for glob in (f".{name}", f"torch.*{name}")],
    screen=may_be_break,
    pattern=pattern,
    conditions=[reason],
    never_compiled=[never_compiled.in_driver],
    priority=-100,
    advice="compute on the full size and mask the result, or state the size",
)
