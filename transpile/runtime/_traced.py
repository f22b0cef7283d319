"""The entry points that Dynamo inlines. Each hands over to code that runs while it traces.

That code reads the entry point's variables and sets `done`. If it refuses, the graph breaks, `done`
stays empty, and the caller goes on with the Python construct.
"""

from __future__ import annotations

from typing import Any

import torch

from transpile.runtime._private import frames

try:
    from transpile.runtime import _guards, _messages, _select
    from transpile.runtime._private import selftest
    from transpile.runtime._private.breaks import comptime, while_tracing

    selftest.run()
except Exception as error:
    frames.warn_unsupported(error)
    IS_SUPPORTED = False
else:
    IS_SUPPORTED = True
    _trace_where = while_tracing(_select.where)
    _trace_connect = while_tracing(_select.connect)
    _trace_negate = while_tracing(_select.negate)
    _trace_guard = while_tracing(_guards.guard)
    _trace_write = while_tracing(_messages.write)

Done = tuple[Any, ...]


def _is_predicate(condition: object) -> bool:
    """A tensor with several elements has no truth, and must go on raising."""
    return IS_SUPPORTED and isinstance(condition, torch.Tensor) and condition.numel() == 1


def where(
    condition: object, then: object, otherwise: object, operands: object, caches: object
) -> Done:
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


def guard(condition: object, thunk: object, is_assert: bool) -> Done:
    done: Done = ()
    if _is_predicate(condition):
        comptime(_trace_guard)
    return done


def write(function: object, args: object, kwargs: object, late_type: type) -> Done:
    done: Done = ()
    if IS_SUPPORTED:
        comptime(_trace_write)
    return done
