"""The frames that a trace has entered, with their variables as real objects and fake tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch._dynamo import exc

from transpile.runtime._private import patches, releases, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value


def follow(
    trace: Trace, enter: Callable[[Any], None], leave: Callable[[Any, BaseException | None], None]
) -> None:
    """Shows each frame that Dynamo inlines, and then the error that has ended it, if any."""

    def enter_frame(push: Callable[[Any], None], frame: Any) -> None:
        try:
            if frame.parent is not None:
                enter(frame)
        finally:  # Dynamo pops the frame also if `enter` breaks the graph.
            push(frame)

    def leave_frame(pop: Callable[[], Any]) -> Any:
        frame, error = pop(), sys.exc_info()[1]
        if frame.parent is not None:
            leave(frame, None if error is handled else error)
        return frame

    handled = sys.exc_info()[1]
    patches.ENTER_FRAME.wrap(trace.output, enter_frame)
    patches.LEAVE_FRAME.wrap(trace.output, leave_frame)


def end_graph_before_loop(trace: Trace) -> None:
    """At a break in a loop, Dynamo gives up the whole frame. This gives up only its rest."""
    root = trace.output.root_tx
    if root.current_speculation is not None and root.maybe_has_backedge():
        root.current_speculation.fail_and_restart_analysis(False)


def is_crash(error: BaseException | None) -> bool:
    """Whether Dynamo itself has failed. An IndexError may be an operator's, on fake tensors."""
    is_foreseen = isinstance(error, exc.TorchDynamoException | IndexError)
    return isinstance(error, exc.InternalTorchDynamoError) or (
        isinstance(error, Exception) and not is_foreseen
    )


def variables_of(frame: Any) -> dict[str, list[Any]]:
    return {name: variable(frame, name) for name in frame.symbolic_locals}


def variable(frame: Any, name: str) -> list[Any]:
    """What it is or contains. That adds guards, as a use of the variable would."""
    if name not in frame.symbolic_locals:
        return [frame.f_globals.get(name)]
    return _contents(frame, frame.symbolic_locals[name])


def _contents(frame: Any, value: Value) -> list[Any]:
    found, seen = [], set()

    def note(part: Value) -> None:
        if id(part := part.realize()) in seen:
            return
        seen.add(id(part))
        if type(part).__name__ == "CellVariable":
            is_bound = frame.output.side_effects.has_pending_mutation(part)
            if is_bound or part.pre_existing_contents is not None:
                note(frame.output.side_effects.load_cell(part))
        elif values.is_tensor(part):
            found.append(values.example(part))
        elif method := values.bound_method(part):
            note(method[0])
        elif values.type_of(part) in (dict, list, tuple) or values.is_new_object(part):
            releases.visit(note, [part], frame.output.side_effects)
        elif (real := values.as_object(part)) is not values.ABSENT:
            found.append(real)
        elif code := values.code_of(part):
            found.append(code)

    note(value)
    return found


def instructions_left(frame: Any) -> list[Any]:
    """Those after the one that is being traced."""
    at = frame.instruction_pointer
    return [] if at is None else list(frame.instructions[at:])


def operands_of(frame: Any) -> list[Any]:
    """What is on its stack."""
    pending = (value for value in frame.stack if type(value).__name__ != "NullVariable")
    return [part for value in pending for part in _contents(frame, value)]
