"""`torch._check_tensor_all` runs inside the graph.

Before:

    torch._check_tensor_all(x >= 0)

After:

    _rt.lift(torch._check_tensor_all)(x >= 0)
"""

from __future__ import annotations

from transpile.rule import BreakKind, Pattern, Rule, Template

from .shared import guards

RULE = Rule(
    name="torch-check",
    message="torch's own check on a tensor can run inside the graph",
    breaks=BreakKind.BRANCH,
    pattern=Pattern(
        "{check}({*args})", check=["torch._check_tensor_all", "torch._check_tensor_all_with"]
    ),
    conditions=[guards.nothing_catches_it],
    replacement=Template("{rt}.lift({check})({*args})"),
    advice=guards.ADVICE,
)
