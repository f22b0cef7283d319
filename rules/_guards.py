"""What `if ...: raise` and `assert` have in common."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis import effects
from transpile.rule import Site

from ._tests import can_be_delayed

CAVEATS = ["compiled, the exception comes from inside the graph"]


def nothing_catches_it(site: Site[Any]) -> str | None:
    if site._facts.scope.may_catch(site.node):
        return "a `try` or `with` around the check would not see its exception"
    return None


def message_can_wait(site: Site[Any], parts: list[ast.expr]) -> str | None:
    """A compiled graph builds the exception from copies, so side effects would be lost."""
    if effects.changes_state(parts, site._facts.scope):
        return "building the exception has side effects"
    return can_be_delayed(site, parts, "the message")
