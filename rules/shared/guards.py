"""What `if ...: raise` and `assert` have in common."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.python import source_lines
from transpile.analysis.python.syntax import TRY_STATEMENTS, may_swallow
from transpile.rule import Reason, Site

from .conditions import can_be_delayed

ADVICE = (
    "check the input before it reaches compiled code, "
    "or put the check under `if not torch.compiler.is_compiling():`"
)
HAS_SIDE_EFFECTS = Reason(
    "building the exception has side effects",
    "build the exception from values alone, and change state where it is caught",
)
_PASSIVE_MANAGERS = {"contextlib.nullcontext", "torch.cuda.device", "torch.device"}


def failing_arm(site: Site[ast.If]) -> list[ast.stmt]:
    return source_lines.failing_arm(site.node, site.parent)


def nothing_catches_it(site: Site[Any]) -> str | None:
    scope = site.facts.scope
    for node in (site.node, *scope.ancestors(site.node)):
        if _may_intercept(site, scope.parents[node], node):
            return Reason(
                "a `try` or `with` around the check would not see its exception",
                "move the check out of the block, or test the condition instead of catching",
            )
    return None


def _may_intercept(site: Site[Any], parent: ast.AST, child: ast.AST) -> bool:
    if isinstance(parent, TRY_STATEMENTS):
        return bool(parent.finalbody) or child not in parent.orelse
    if isinstance(parent, ast.With | ast.AsyncWith) and may_swallow(parent):
        callees = (getattr(item.context_expr, "func", item.context_expr) for item in parent.items)
        return not all(site.resolve(callee) in _PASSIVE_MANAGERS for callee in callees)
    return False


def message_can_wait(site: Site[Any], parts: list[ast.expr]) -> str | None:
    """A compiled graph builds the exception from copies, so side effects would be lost."""
    if site.changes_state(parts):
        return HAS_SIDE_EFFECTS
    return can_be_delayed(site, parts, "the message")
