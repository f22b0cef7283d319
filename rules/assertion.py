"""An `assert` on a tensor moves into the graph, and still raises AssertionError with its message.

Before:

    assert x.sum() > 0, f"weights sum to {x.sum():.2f}"

After:

    assert _rt.holds(x.sum() > 0, lambda: f"weights sum to {x.sum():.2f}")

It stays an `assert`, so `python -O` still removes it.
"""

from __future__ import annotations

import ast

from transpile.rule import BreakKind, Fix, Pattern, Rule, Site, Template

from .shared import conditions, guards, plain


def message_can_wait(site: Site[ast.Assert]) -> str | None:
    return guards.message_can_wait(site, [site.node.msg] if site.node.msg else [])


def plain_replacement(site: Site[ast.Assert]) -> Fix:
    code = plain.assert_async(site, site.node.test, True, site.node.msg)
    return Fix(code, caveats=[*plain.GUARD_CAVEATS, "runs under `python -O` too"])


RULE = Rule(
    name="assert",
    message="an assert on a tensor can run inside the graph",
    breaks=BreakKind.BRANCH,
    pattern=Pattern("assert {test}, {message}", "assert {test}", tensor="test"),
    conditions=[conditions.test_can_be_traced, guards.nothing_catches_it, message_can_wait],
    replacement=Template(
        "assert {rt}.holds({test:truth}, lambda: {message})",
        "assert {rt}.holds({test:truth})",
    ),
    plain_conditions=[plain.test_is_plain],
    plain_replacement=plain_replacement,
    advice=guards.ADVICE,
)
