"""`torch._check_tensor_all` runs inside the graph.

Before:

    torch._check_tensor_all(x >= 0)

After:

    _rt.lift(torch._check_tensor_all)(x >= 0)
"""

from __future__ import annotations

import ast

from transpile.rule import Rule, Site

from . import _guards, _lift

_CHECKS = ("torch._check_tensor_all", "torch._check_tensor_all_with")


def is_break(site: Site[ast.Call]) -> bool:
    return site.resolve(site.node.func) in _CHECKS and not site._facts.serves_host


RULE = Rule(
    name="torch-check",
    message="torch's own check on a tensor can run inside the graph",
    node=ast.Call,
    pattern=is_break,
    conditions=[_guards.nothing_catches_it],
    replacement=_lift.replacement,
    advice=_guards.ADVICE,
)
