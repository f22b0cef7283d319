"""A number or truth value that is read out of a tensor stays in the graph.

It covers `.item()`, `.tolist()`, `float`, `int`, `bool`, `math.*`, `any`, `all`, `torch.equal`,
`torch.allclose` and `v in t`. The number keeps its double precision, and carries no gradient.

Before:

    peak = x.abs().max().item()
    y = x / peak + int(peak)

After:

    peak = _rt.lift(x.abs().max()).item()
    y = x / peak + _rt.lift(int)(peak)
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import (
    BreakKind,
    Condition,
    MayBeTensor,
    Pattern,
    Reason,
    Rule,
    Site,
    Template,
    syntax,
)

from .shared import lift, never_compiled, rows, scalars


def is_break(site: Site[Any]) -> bool:
    return scalars.reads_tensor(site) or scalars.converts_traced_number(site)


def may_be_break(node: ast.Call | ast.Compare, may_be_tensor: MayBeTensor) -> bool:
    if isinstance(node, ast.Compare):
        return isinstance(node.ops[0], ast.In | ast.NotIn) and may_be_tensor(node)
    return syntax.called_name(node) in scalars.METHODS or any(
        isinstance(part, ast.List | ast.Tuple) or may_be_tensor(part) for part in node.args
    )


def of_a_read(condition: Condition) -> Condition:
    """A conversion follows the read that gave its number, whatever becomes of it."""
    return lambda site: condition(site) if scalars.reads_tensor(site) else None


def operand_has_fixed_length(site: Site[Any]) -> str | None:
    operands = site.callee(site.node).inputs if isinstance(site.node, ast.Call) else []
    if any(site.is_tensor(each) and rows.has_varying_length(site, each) for each in operands):
        return Reason(
            "the number is read from a tensor whose length depends on values",
            "reduce over a mask instead, as in `mask.int().argmax()` for the first match",
        )
    return None


RULE = Rule(
    name="scalar",
    message="this scalar read from a tensor can stay in the graph",
    breaks=BreakKind.SCALAR,
    always_breaks=True,
    pattern=Pattern(
        "{tensor}.{method}({*args})",
        "{function}({*args})",
        "{item} in {tensor}",
        "{item} not in {tensor}",
        method=scalars.METHODS,
        function=scalars.FUNCTIONS,
        when=[is_break, lift.is_pending],
    ),
    screen=may_be_break,
    conditions=[of_a_read(scalars.is_not_compared_with_is)],
    heuristics=[
        of_a_read(scalars.can_stay_in_graph),
        of_a_read(scalars.is_needed_in_graph),
        of_a_read(scalars.tests_can_be_repaired),
        operand_has_fixed_length,
    ],
    never_compiled=[never_compiled.in_setup_code],
    replacement=Template(
        "{rt}.lift({tensor}).{method}({*args})",
        "{rt}.lift({function})({*args})",
        "{item} in {rt}.lift({tensor})",
        "{item} not in {rt}.lift({tensor})",
    ),
    advice="compute with the tensor itself, and read it outside the compiled code",
)
