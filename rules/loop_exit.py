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

from transpile.rule import Rule

from ._jumps import tensor_exits
from ._loops import LoopPlan

RULE = Rule(
    name="loop-exit",
    message="a turn that a tensor may cut short can be a select",
    node=(ast.For, ast.While),
    pattern=lambda site: bool(tensor_exits(site, site.node.body)),
    conditions=[lambda site: LoopPlan(site).obstacle()],
    replacement=lambda site: LoopPlan(site).lowering(),
    advice="run a fixed number of turns, and hold the state with `torch.where` once it is done",
)
