"""The entry points that Dynamo inlines. Each hands over to code that runs while it traces.

That code reads the entry point's variables and sets `done`. If it refuses, the graph breaks, `done`
stays empty, and the caller goes on with the Python construct.
"""

from __future__ import annotations

from typing import Any

import torch

from transpile.runtime._private import frames, supported

try:
    supported.check()  # ahead of the imports, which register operators and hooks

    from transpile.runtime._ahead import python_reads
    from transpile.runtime._ahead.alternatives import instead_of_break, instead_of_lift
    from transpile.runtime._backend import graph_wrapper, retry, uploads
    from transpile.runtime._branches import if_conversion, loops
    from transpile.runtime._devices import half_precision
    from transpile.runtime._effects import guards, messages
    from transpile.runtime._graph.deferred_stores import store_if  # noqa: F401 - graphs load it
    from transpile.runtime._private import breaks, selftest
    from transpile.runtime._private.breaks import comptime, declining, while_tracing
    from transpile.runtime._symbolic import lifting
    from transpile.runtime._unsupported import plain_code

    selftest.run()
except Exception as error:
    frames.warn_unsupported(error)
    IS_SUPPORTED = False
else:
    IS_SUPPORTED = True
    breaks.entry_observers.append(python_reads.note_site)
    breaks.entry_observers.append(plain_code.begin)
    breaks.site_observers.append(graph_wrapper.note_site)
    breaks.site_observers.append(half_precision.watch)
    breaks.site_observers.append(uploads.watch)
    breaks.site_observers.append(retry.note_site)
    _trace_where = while_tracing(instead_of_break(if_conversion.where, "condition"))
    _trace_connect = while_tracing(instead_of_break(if_conversion.connect, "first"))
    _trace_negate = while_tracing(instead_of_break(if_conversion.negate, "condition"))
    _trace_guard = while_tracing(instead_of_break(guards.guard, "condition"))
    _trace_write = while_tracing(messages.write)
    _trace_surely = while_tracing(instead_of_break(loops.surely, "stopped"))
    _trace_repeat = declining(loops.repeat)
    _trace_lift = declining(lifting.prepare)
    _trace_apply = declining(instead_of_lift(lifting.apply))
    _trace_ahead = while_tracing(lambda _: None)  # as any site does, it turns deciding ahead on

Done = tuple[Any, ...]


def _is_predicate(condition: object) -> bool:
    """A tensor with several elements has no truth, and must go on raising."""
    if isinstance(condition, torch.Tensor):
        return IS_SUPPORTED and condition.numel() == 1
    return IS_SUPPORTED and isinstance(condition, (int, float))  # it may be a traced number


def where(condition: object, then: object, otherwise: object, operands: object) -> Done:
    done: Done = ()
    if _is_predicate(condition):
        comptime(_trace_where)
    return done


def connect(first: object, second: object, is_and: bool) -> Done:
    done: Done = ()
    if _is_predicate(first):
        comptime(_trace_connect)
    return done


def negate(condition: object) -> Done:
    done: Done = ()
    if _is_predicate(condition):
        comptime(_trace_negate)
    return done


def guard(condition: object, thunk: object, is_assert: bool, on_device: bool) -> Done:
    done: Done = ()
    if _is_predicate(condition):
        comptime(_trace_guard)
    return done


def write(function: object, args: object, kwargs: object, late_type: type) -> Done:
    done: Done = ()
    if IS_SUPPORTED:
        comptime(_trace_write)
    return done


def surely(stopped: object) -> Done:
    done: Done = ()
    if _is_predicate(stopped):
        comptime(_trace_surely)
    return done


def _while_loop(test: Any, body: Any, state: tuple[torch.Tensor, ...]) -> Any:
    # torch wants a 0-d boolean, and results that are no aliases.
    return torch.while_loop(
        lambda *now: test(*now).reshape(()) != 0,
        lambda *now: tuple([tensor.clone() for tensor in body(*now)]),
        tuple([tensor.clone() for tensor in state]),
    )


def _selecting_loop(test: Any, body: Any, state: tuple[torch.Tensor, ...]) -> Any:
    """When it has no iteration, torch's loop copies its state and has wrong gradients."""
    iterates = test(*state).reshape(()) != 0

    def iteration(_: torch.Tensor, *now: torch.Tensor) -> tuple[torch.Tensor, ...]:
        after = body(*now)
        return (test(*after).reshape(()) != 0, *after)

    _, *final = _while_loop(lambda goes_on, *_: goes_on, iteration, (iterates, *state))
    return tuple([torch.where(iterates, final[at], state[at]) for at in range(len(state))])


def repeat(
    test: object,
    body: object,
    state: object,
    selecting_loop: object = _selecting_loop,
) -> Done:
    done: Done = ()
    if IS_SUPPORTED:
        comptime(_trace_repeat)
    return done


def ahead() -> None:
    if IS_SUPPORTED:
        comptime(_trace_ahead)


def lift(value: object) -> bool:
    if IS_SUPPORTED:
        comptime(_trace_lift)
    return IS_SUPPORTED


def apply(function: object, method: str, args: object, kwargs: object, dense: bool) -> Done:
    done: Done = ()
    comptime(_trace_apply)
    return done
