"""What `if ...: raise` and `assert` have in common."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis import effects
from transpile.analysis.syntax import always_leaves
from transpile.rule import Site

from ._tests import can_be_delayed

CAVEATS = ["compiled, the exception comes from inside the graph"]


def failing_arm(site: Site[ast.If]) -> list[ast.stmt]:
    """The one arm that ends in `raise`, if any. After an early return, that is what follows."""
    node = site.node
    following = site._facts.scope.statements_after(node)[:1] if always_leaves(node.body) else []
    arms = [arm for arm in (node.body, node.orelse or following) if arm and _raises(arm)]
    return arms[0] if len(arms) == 1 else []


def _raises(arm: list[ast.stmt]) -> bool:
    return isinstance(arm[-1], ast.Raise)


def nothing_catches_it(site: Site[Any]) -> str | None:
    if site._facts.scope.may_catch(site.node):
        return "a `try` or `with` around the check would not see its exception"
    return None


def message_can_wait(site: Site[Any], parts: list[ast.expr]) -> str | None:
    """A compiled graph builds the exception from copies, so side effects would be lost."""
    if effects.changes_state(parts, site._facts.scope):
        return "building the exception has side effects"
    return can_be_delayed(site, parts, "the message")
