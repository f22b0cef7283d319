"""Keeps the break before a lazy module, where initialising it early would show."""

from __future__ import annotations

from transpile.runtime._graph import random_ops
from transpile.runtime._private import breaks, hooks, surroundings
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal


def watch(trace: Trace) -> None:
    if trace.is_first("lazy modules"):
        hooks.before_lazy_modules(trace, _check)


def _check(trace: Trace) -> None:
    if surroundings.is_inside_arm(trace):
        raise Refusal("an arm calls a lazy module that is not initialised yet")
    if any(map(random_ops.may_draw, trace.output.graph.nodes)):
        reason = "a lazy module after it would be initialised ahead of an earlier random operator"
        breaks.take_back_all(trace, Refusal(reason))
