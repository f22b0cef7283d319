"""Marks the place of a guard or a message in the graph, until `scheduling` has decided on it."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from transpile.runtime._effects import call_stack, message_buffer
from transpile.runtime._effects.message_values import Inputs, Recipe, Snapshot
from transpile.runtime._graph import deferred_stores
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import frames, module_calls, operators, surroundings, terms, values
from transpile.runtime._private.arms import Arm, tracing_arm
from transpile.runtime._private.frames import Place
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal


class Effect(NamedTuple):
    action: Callable[[Inputs], None]
    description: str
    """Differs if the actions differ, and is the same in another process."""
    identity: object
    is_message: bool
    may_raise: bool
    number_count: int
    """How many of its node's last tensors it takes as Python numbers."""
    written: list[Node]
    """The inputs whose contents come ahead of those. An arm has written only its copy of them."""
    assertion: str | None
    """The text of an `assert` that torch alone takes into the graph, without a sync."""
    falls_back: bool = False
    """Whether it has the whole graph rolled back, and the frame run as Python."""


def of(trace: Trace) -> dict[Node, Effect]:
    return trace.shared("effects", dict[Node, Effect])


def check_surroundings(trace: Trace) -> None:
    if surroundings.is_in_transform(trace):
        raise Refusal("it is inside a higher-order operator, which may drop or repeat it")
    if surroundings.is_inside_foreign_with(trace):
        raise Refusal("it is inside a context manager that a graph does not enter")


@contextlib.contextmanager
def harmlessly(
    trace: Trace,
    reason: str = "building the message has side effects",
    may_advance: Value | None = None,
) -> Iterator[Arm]:
    """For code that a graph runs although the program may not. Even an attribute can run code."""
    earlier_stores = len(deferred_stores.waiting(trace))
    with tracing_arm(trace, may_advance) as arm:
        yield arm
    if len(deferred_stores.waiting(trace)) > earlier_stores:
        raise Refusal("code that the program may not reach stores an attribute")
    audit.check_harmless(arm.nodes)
    if arm.stores or arm.appended:
        raise Refusal(reason)


def emit(
    trace: Trace,
    when: Value | None,
    snapshot: Snapshot,
    call: Recipe,
    is_muted: Callable[[], bool] | None = None,
    is_message: bool = False,
    may_raise: bool = True,
    assertion: str | None = None,
) -> Value:
    """`call` gives a function with its arguments. Returns the new node.

    While `is_muted()`, the arguments are not even built, which would copy their tensors.
    """
    stack, modes = module_calls.stack(trace), Modes.now()
    grad_enabled_outside = surroundings.grad_enabled_at_entry(trace)
    runs_code = snapshot.runs_code  # the action must not keep the snapshot, and so the trace

    def action(inputs: Inputs) -> None:
        if is_muted and is_muted():
            return
        try:
            with modes.restored() if runs_code else contextlib.nullcontext():
                function, args, kwargs = call(inputs)
            places = itertools.chain(stack, _callers_of(stack[-1]))
            message_buffer.run(is_message, call_stack.call_from, places, function, args, kwargs)
        except BaseException:
            # An exception skips the node that would have ended a `no_grad` block.
            torch.set_grad_enabled(grad_enabled_outside)
            raise

    places = tuple((place.globals.get("__name__"), place.line) for place in stack)
    description = repr(
        [places, stack[-1].function, modes, grad_enabled_outside, snapshot.description]
    )
    identity = [id(place.globals) for place in stack], snapshot.identities
    is_in_arm = may_raise and surroundings.is_inside_arm(trace)
    written = mutations.inputs_written(trace.graph) if is_in_arm else []
    tensors = [*snapshot.tensors, *(terms.of(one).detach() for one in written), *snapshot.numbers]
    label = f"line{surroundings.site(trace).line}"
    marker = trace.emit(operators.EFFECT, when, label, tensors, snapshot.sizes, None)
    of(trace)[values.node_of(marker)] = Effect(
        action,
        description,
        identity,
        is_message,
        may_raise,
        len(snapshot.numbers),
        written,
        assertion,
    )
    return marker


def has_messages(trace: Trace) -> bool:
    return any(effect.is_message for effect in of(trace).values())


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
            for device in Modes.now().autocast.keys() - self.autocast.keys():
                stack.enter_context(torch.autocast(device, enabled=False))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield


def _callers_of(root: Place) -> Iterator[Place]:
    """The frames above the compiled one. Only now, as the graph runs, are they known."""
    stack = frames.stack_from(sys._getframe())
    for place in stack:
        if (place.filename, place.function) == (root.filename, root.function):
            yield from stack
