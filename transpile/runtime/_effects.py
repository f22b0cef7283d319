"""Puts an action into the graph, to run in order with the others."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from transpile.runtime import _audit, _held, _late_stores, _origin
from transpile.runtime._private import (
    ddp,
    disk_cache,
    frames,
    lite_mode,
    module_calls,
    operators,
    surroundings,
)
from transpile.runtime._private.arms import tracing_arm
from transpile.runtime._private.frames import Place
from transpile.runtime._private.modes import end_autocast_on_failure
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._snapshot import Inputs, Recipe, Snapshot


def check_surroundings(trace: Trace) -> None:
    if surroundings.is_in_transform(trace):
        raise Refusal("it is inside a higher-order operator, which may drop or repeat it")
    if surroundings.is_inside_foreign_with(trace):
        raise Refusal("it is inside a context manager that a graph does not enter")


@contextlib.contextmanager
def harmlessly(trace: Trace) -> Iterator[None]:
    """Reading an attribute can run code, and a graph does so whether or not the action runs."""
    earlier_stores = len(_late_stores.waiting(trace))
    with tracing_arm(trace) as arm:
        yield
    _late_stores.check_none_since(trace, earlier_stores)
    _audit.check_harmless(arm.nodes)
    if arm.stores:
        raise Refusal("building the message has side effects")


def emit(
    trace: Trace,
    when: Value | None,
    snapshot: Snapshot,
    call: Recipe,
    is_muted: Callable[[], bool] | None = None,
    is_message: bool = False,
) -> Value:
    """`call` gives a function with its arguments. Returns the token of the new node.

    While `is_muted()`, the arguments are not even built, which would copy their tensors.
    """
    if lite_mode.would_fail_on_effects(trace):
        raise Refusal("in this torch, Inductor's lite mode cannot hold it while gradients are on")
    stack, modes, grad_enabled_outside = (
        module_calls.stack(trace),
        Modes.now(),
        surroundings.grad_enabled_at_entry(trace),
    )
    runs_code = snapshot.runs_code  # the action must not keep the snapshot, and so the trace

    def action(tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> None:
        if is_muted and is_muted():
            return
        try:
            with modes.restored() if runs_code else contextlib.nullcontext():
                function, args, kwargs = call(Inputs(tensors, numbers))
            places = itertools.chain(stack, _callers_of(stack[-1]))
            _held.run(is_message, _origin.call_from, places, function, args, kwargs)
        except BaseException:
            # An exception skips the node that would have ended a `no_grad` block.
            torch.set_grad_enabled(grad_enabled_outside)
            raise

    places = tuple((place.globals.get("__name__"), place.line) for place in stack)
    description = repr(
        [places, stack[-1].function, modes, grad_enabled_outside, snapshot.description]
    )
    identity = [id(place.globals) for place in stack], snapshot.identities
    key = operators.register(f"line{surroundings.site(trace).line}", description, identity, action)
    ddp.allow_split_with_effects(trace)
    disk_cache.allow(trace)
    end_autocast_on_failure(trace)
    tokens = trace.shared("tokens", lambda: [None])
    tokens.append(
        trace.emit(operators.EFFECT, when, key, snapshot.tensors, snapshot.numbers, tokens[-1])
    )
    if is_message:
        trace.shared("messages", list[Value]).append(tokens[-1])
    return tokens[-1]


def has_messages(trace: Trace) -> bool:
    return bool(trace.shared("messages", list[Value]))


class Modes(NamedTuple):
    """A compiled graph runs without the switches that were on when it was traced."""

    grad_enabled: bool
    autocast: dict[str, torch.dtype]

    @classmethod
    def now(cls) -> Modes:
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        return cls(torch.is_grad_enabled(), {d: torch.get_autocast_dtype(d) for d in devices})

    @classmethod
    def at_entry(cls, trace: Trace) -> Modes:
        return cls(surroundings.grad_enabled_at_entry(trace), surroundings.autocast_at_entry(trace))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.grad_enabled), contextlib.ExitStack() as stack:
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield


def _callers_of(root: Place) -> Iterator[Place]:
    """The frames above the compiled one. Only now, as the graph runs, are they known."""
    stack = frames.stack_from(sys._getframe())
    for place in stack:
        if (place.filename, place.function) == (root.filename, root.function):
            yield from stack
