"""An `assert` on a tensor moves into the graph, and still raises AssertionError with its message.

Before:

    assert x.sum() > 0, f"weights sum to {x.sum():.2f}"

After:

    assert _rt.holds(x.sum() > 0, lambda: f"weights sum to {x.sum():.2f}")

It stays an `assert`, so `python -O` still removes it.
"""

from __future__ import annotations

import ast

from transpile.rule import Code, Fix, Rule, Site

from . import _guards, _plain, _tests


def message_can_wait(site: Site[ast.Assert]) -> str | None:
    return _guards.message_can_wait(site, [site.node.msg] if site.node.msg else [])


def replacement(site: Site[ast.Assert]) -> Fix:
    arguments = [_tests.traceable(site, site.node.test)]
    if site.node.msg:
        arguments.append(Code("lambda: {message}", message=site.node.msg))
    code = Code("assert {rt}.holds({list})", rt=site.runtime, list=Code.join(", ", arguments))
    return Fix(code)


def plain_replacement(site: Site[ast.Assert]) -> Fix:
    code = _plain.assert_async(site, site.node.test, True, site.node.msg)
    return Fix(code, caveats=[*_plain.GUARD_CAVEATS, "runs under `python -O` too"])


RULE = Rule(
    name="assert",
    message="an assert on a tensor can run inside the graph",
    node=ast.Assert,
    pattern=_tests.tests_a_tensor,
    conditions=[_tests.test_can_be_traced, _guards.nothing_catches_it, message_can_wait],
    replacement=replacement,
    advice=_guards.ADVICE,
    plain_conditions=[_plain.test_is_plain],
    plain_replacement=plain_replacement,
)
