"""`print`, logger calls and `warnings.warn` in model code no longer split the graph.

They keep their text, level, logger, line and order.

Before:

    print("input", x)
    logger.warning("peak %.1f", x.max().item())

After:

    _rt.defer(print)("input", x)
    _rt.defer(logger.warning)("peak %.1f", _rt.late(lambda: x.max().item()))

`late` marks an argument that formats or reads values. It is evaluated when the graph runs.
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import BreakKind, Code, Pattern, Reason, Rule, Site, Template, syntax

from .shared import conditions, messages, never_compiled

_KERNEL_ERRORS = "LinAlgError", "OutOfMemoryError", "RuntimeError"


def is_break(site: Site[Any]) -> bool:
    is_message = messages.writes_message(site, site.node.value)
    return is_message and (is_in_arm(site) or messages.would_split_graph(site))


def is_in_arm(site: Site[Any]) -> bool:
    """Under a test on a tensor, a message must move for the sake of that branch."""
    tests = (node.test for node in site.ancestors() if isinstance(node, ast.If))
    return any(map(site.depends_on_tensor, tests))


def in_setup_code(site: Site[Any]) -> str | None:
    return (never_compiled.in_driver if is_in_arm(site) else never_compiled.in_setup_code)(site)


def follows_a_failure(site: Site[Any]) -> str | None:
    """A kernel fails only when it runs, so no trace enters a handler for its errors."""
    for caught in (node.type for node in site.ancestors() if isinstance(node, ast.ExceptHandler)):
        errors = caught.elts if isinstance(caught, ast.Tuple) else [caught]
        if all(each and (syntax.path_of(each) or "").endswith(_KERNEL_ERRORS) for each in errors):
            return "it handles the error of a kernel"
    return None


def is_late(site: Site[Any], part: ast.expr) -> bool:
    # Dynamo cannot trace `logging.getLogger(...)`, so a logger fetched on the spot waits too.
    is_callee = part is site.holes["write"]
    return not syntax.is_plain_read(part) if is_callee else messages.needs_values(part)


def late(site: Site[Any], part: ast.expr) -> Code | ast.expr:
    delayed = Code("{rt}.late(lambda: {part})", rt=site.runtime, part=part)
    return delayed if is_late(site, part) else part


def needs_no_live_frame(site: Site[Any]) -> str | None:
    call = site.node.value
    if syntax.called_name(call) == "exception" or syntax.keyword_of(call, "exc_info", "stack_info"):
        return Reason(
            "the message shows the current exception or stack",
            "log the exception or the stack outside the compiled code",
        )
    return None


def arguments_can_wait(site: Site[Any]) -> str | None:
    call = site.node.value
    named = [keyword.value for keyword in call.keywords if keyword.arg]
    positional = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
    parts = [part for part in (call.func, *positional, *named) if is_late(site, part)]
    if parts and site.changes_state(syntax.arguments_of(call)):
        return messages.HAS_SIDE_EFFECTS
    return conditions.can_be_delayed(site, parts, "the message")


RULE = Rule(
    name="log",
    message="this print or log call can run without a graph break",
    breaks=BreakKind.MESSAGE,
    pattern=Pattern("{write}({*args})", statement=True, when=[is_break]),
    calls=messages.CALLS,
    conditions=[needs_no_live_frame, arguments_can_wait],
    never_compiled=[follows_a_failure, in_setup_code],
    replacement=Template("{rt}.defer({write:late})({*args:late})", late=late),
    advice=messages.ADVICE,
)
