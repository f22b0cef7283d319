"""What holds for unbacked SymInts if some of them are 0, or if none is 0 or 1."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    free_unbacked_symbols,
    statically_known_true,
)

from transpile.live._dynamo import patches
from transpile.runtime._private import nodes
from transpile.runtime._private.trace import Trace

Symbol = Any


def symbols_in(value: object) -> set[Symbol]:
    return set(free_unbacked_symbols(nodes.leaves(value)))


def given(zeros: Collection[Symbol], number: Any) -> Any:
    """A size or a test, as a sympy expression, once `zeros` are 0."""
    if isinstance(number, int | float):
        return number
    expr = number.node.expr if isinstance(number, torch.SymInt | torch.SymBool) else number
    try:
        return expr.xreplace(dict.fromkeys(zeros, sympy.S.Zero))
    except ZeroDivisionError:
        return sympy.nan


def zero_unless(trace: Trace, test: torch.SymBool | torch.SymInt, outcome: bool) -> set[Symbol]:
    """The sizes that are 0 whenever the truth of `test` is not `outcome`."""
    truth = (test if isinstance(test, torch.SymBool) else test != 0).node.expr  # type: ignore[union-attr]
    sizes = _sizes_in(trace, truth)
    return {
        one
        for one in free_unbacked_symbols(truth)
        if all(
            truth.xreplace({one: sign * _positive()}) is sympy.sympify(outcome)
            for sign in ([1] if one in sizes else [1, -1])
        )
    }


def rules_out(trace: Trace, zeros: Collection[Symbol]) -> bool:
    """Whether the graph asserts something that is false once `zeros` are 0."""
    groups = trace.output.shape_env.deferred_runtime_asserts.values()
    return any(given(zeros, one.expr) is sympy.false for group in groups for one in group)


@contextlib.contextmanager
def uncounted_assertions(trace: Trace) -> Iterator[None]:
    """An arm may assert things about sizes, since a call that belies them is made again."""
    shape_env = trace.output.shape_env
    before, added = shape_env.num_deferred_runtime_asserts, trace.shared("asserted", list[int])
    yield
    added.append(shape_env.num_deferred_runtime_asserts - before)
    shape_env.num_deferred_runtime_asserts = before


def count_assertions(trace: Trace) -> None:
    """After `uncounted_assertions`. torch's caches go by that count."""
    added = trace.shared("asserted", list[int])
    trace.output.shape_env.num_deferred_runtime_asserts += added.pop()


def assume(test: Any) -> None:
    """The graph asserts it."""
    torch._check(test)


def is_known(test: Any) -> bool:
    return statically_known_true(test)


def assume_several(trace: Trace, before_assuming: Callable[[], None]) -> None:
    """Where torch would fail on a test that only a size of 0 or 1 can turn, the graph asserts."""
    shape_env = trace.output.shape_env

    def evaluate(ask: Callable[..., Any], expr: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return ask(expr, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            sizes = _sizes_in(trace, expr := shape_env.replace(expr))
            usual = expr.xreplace({size: _positive() + 1 for size in sizes})
            if usual not in (sympy.true, sympy.false) or trace.output.should_exit:
                raise
        before_assuming()
        shape_env.guard_or_defer_runtime_assert(expr if usual else ~expr, "a size of 0 or 1")
        return usual

    patches.EVALUATION.wrap(shape_env, evaluate)
    trace.output.add_cleanup_hook(functools.partial(patches.EVALUATION.remove, shape_env))


def _sizes_in(trace: Trace, expr: Any) -> list[Symbol]:
    ranges = trace.output.shape_env.var_to_range
    return [one for one in free_unbacked_symbols(expr) if one.is_integer and ranges[one].lower >= 0]


def _positive() -> Symbol:
    return sympy.Dummy(integer=True, positive=True)
