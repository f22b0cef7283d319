"""A `continue`, `break` or `return` on a tensor becomes a `where` in each iteration.

Before:

    for layer in self.layers:
        if x.abs().max() < 1:
            continue
        x = layer(x)
    return x

After:

    for layer in self.layers:
        x = _rt.where(x.abs().max() < 1, lambda: x, lambda: layer(x))
    return x

A `break` sets a flag that guards the later iterations. Eager code leaves the loop as before,
while a graph unrolls all of it.
"""

from __future__ import annotations

import ast

from transpile.rule import BreakKind, MayBeTensor, Rule, syntax

from .shared.jumps import tensor_exits
from .shared.loops import LoopPlan


def may_exit_on_a_tensor(loop: ast.For | ast.While, may_be_tensor: MayBeTensor) -> bool:
    tests = (node for node in syntax.statements_in(loop.body) if isinstance(node, ast.If))
    return any(may_be_tensor(node.test) for node in tests)


RULE = Rule(
    name="loop-exit",
    message="this loop exit on a tensor can become `torch.where` in each iteration",
    breaks=BreakKind.BRANCH,
    always_breaks=True,
    node=(ast.For, ast.While),
    screen=may_exit_on_a_tensor,
    pattern=lambda site: bool(tensor_exits(site, site.node.body)),
    conditions=[lambda site: LoopPlan(site).obstacle()],
    replacement=lambda site: LoopPlan(site).desugaring(),
    advice="run a fixed number of iterations, and freeze the state with `torch.where` once done",
)
