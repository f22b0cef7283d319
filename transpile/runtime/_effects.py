"""Puts an action into the graph, to run in order with the others."""

from __future__ import annotations

import contextlib
import itertools
import sys
import types
import weakref
from collections.abc import Iterator, Sequence

import torch

from transpile.runtime import _audit, _origin
from transpile.runtime._private import frames, operators
from transpile.runtime._private.arms import tracing_arm
from transpile.runtime._private.frames import Place
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._snapshot import Inputs, Recipe, Snapshot

MOST_VARIANTS = 3
"""A message that needs more graphs than this holds a Python value that keeps changing."""

# Dynamo compiles one frame at a time, so this needs no lock.
_variants: weakref.WeakKeyDictionary[types.CodeType, dict[int, set[str]]]
_variants = weakref.WeakKeyDictionary()


def check_surroundings(trace: Trace) -> None:
    if trace.is_in_transform:
        raise Refusal("it is inside a higher-order operator, which may drop or repeat it")
    if trace.is_inside_foreign_with:
        raise Refusal("it is inside a context manager that a graph does not enter")


@contextlib.contextmanager
def harmlessly(trace: Trace) -> Iterator[None]:
    """Reading an attribute can run code, and a graph does so whether or not the action runs."""
    with tracing_arm(trace) as arm:
        yield
    _audit.check_arm(arm.nodes)
    if arm.stores:
        raise Refusal("building the message has side effects")


def emit(trace: Trace, when: Value | None, snapshot: Snapshot, call: Recipe) -> Value:
    """`call` gives a function with its arguments. Returns the token of the new node."""
    stack, grad_enabled = trace.stack(), trace.grad_enabled_at_entry
    root = stack[-1]

    def action(tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> None:
        try:
            function, args, kwargs = call(Inputs(tensors, numbers))
            _origin.call_from(itertools.chain(stack, _callers_of(root)), function, args, kwargs)
        except BaseException:
            # An exception skips the node that would have ended a `no_grad` block.
            torch.set_grad_enabled(grad_enabled)
            raise

    places = [(p.globals.get("__name__"), p.function, p.line) for p in stack]
    description = repr([places, grad_enabled, snapshot.description])
    identity = [id(place.globals) for place in stack], snapshot.identities
    key = operators.register(f"line{stack[2].line}", description, identity, action)
    seen = _variants.setdefault(trace.root_code, {}).setdefault(trace.ordinal, set())
    seen.add(key)
    if min(len(seen), trace.recompilations + 1) > MOST_VARIANTS and not trace.break_is_fatal:
        raise Refusal("the message holds a Python value that changes from call to call")
    return trace.emit(operators.EFFECT, when, key, snapshot.tensors, snapshot.numbers)


def _callers_of(root: Place) -> Iterator[Place]:
    """The frames above the compiled one. Only now, as the graph runs, are they known."""
    stack = frames.stack_from(sys._getframe())
    for place in stack:
        if (place.filename, place.function) == (root.filename, root.function):
            yield from stack
