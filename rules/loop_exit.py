"""A `continue`, `break` or `return` under a test on a tensor becomes a select in each turn.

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

A `break` sets a flag that guards the later turns. Eager code leaves the loop as before, while a
graph holds all its turns.
"""

from __future__ import annotations

import ast

from transpile.rule import BreakKind, MayBeTensor, Rule, syntax

from .shared.jumps import tensor_exits
from .shared.loops import LoopPlan


def may_exit_on_a_tensor(loop: ast.For | ast.While, may_be_tensor: MayBeTensor) -> bool:
    tests = (node for node in syntax.walk(loop.body, stop=ast.expr) if isinstance(node, ast.If))
    return any(may_be_tensor(node.test) for node in tests)


RULE = Rule(
    name="loop-exit",
    message="a turn that a tensor may cut short can be a select",
    breaks=BreakKind.BRANCH,
    always_breaks=True,
    node=(ast.For, ast.While),
    screen=may_exit_on_a_tensor,
    pattern=lambda site: bool(tensor_exits(site, site.node.body)),
    conditions=[lambda site: LoopPlan(site).obstacle()],
    replacement=lambda site: LoopPlan(site).desugaring(),
    advice="run a fixed number of turns, and hold the state with `torch.where` once it is done",
)
