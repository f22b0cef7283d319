"""The entry points under non-strict export, where no Dynamo is watching.

A site that needs one gets a Dynamo trace of its own, so the same audit decides as everywhere else.
Each function gives an empty tuple where the Python construct will do.
"""

from __future__ import annotations

import collections
import dis
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from transpile.runtime import _traced
from transpile.runtime._private import frames
from transpile.runtime._refusal import ExportRefusal, Refusal

if _traced.IS_SUPPORTED:
    from transpile.runtime._branches import loops
    from transpile.runtime._effects import assertion_text, exporting
    from transpile.runtime._private import export_capture, exports, nodes, recording

Done = tuple[Any, ...]


def is_recording() -> bool:
    return _traced.IS_SUPPORTED and recording.is_recording()


def _predicate(condition: Any) -> torch.Tensor | None:
    """`condition` as a tensor, if its truth depends on data."""
    if not is_recording():
        return None
    if exports.is_unknown_number(condition):
        truth: Any = condition if isinstance(condition, torch.SymBool) else condition != 0
        return torch.scalar_tensor(truth, dtype=torch.bool, device="cpu")
    return condition if exports.is_unknown_tensor(condition) else None


def where(condition: object, then: Any, otherwise: Any, operands: Sequence[object]) -> Done:
    return _capture_arms(_traced.where, condition, then, otherwise, operands)


def connect(first: object, second: Callable[[], object], is_and: bool) -> Done:
    return _capture_arms(_traced.connect, first, second, is_and)


def negate(condition: object) -> Done:
    predicate = _predicate(condition)
    return () if predicate is None else (predicate.reshape(()) == 0,)


def guard(condition: object, thunk: Callable[[], object] | None, is_assert: bool) -> Done:
    if (predicate := _predicate(condition)) is None:
        return ()
    _check_not_caught()
    scalar, site = predicate.reshape(()), _site()
    message = assertion_text.of_function(thunk, site.f_lineno, site.f_code.co_name)
    nodes.ASSERT_ASYNC(scalar != 0 if is_assert else scalar == 0, message)
    return (None,)


def may_go_on(stopped: object) -> bool:
    """Whether a loop must iterate again, as only data can tell that it has ended."""
    if not is_recording() or not (
        exports.is_unknown_tensor(stopped) or exports.is_unknown_number(stopped)
    ):
        return False
    site = _site()
    held = list(site.f_locals.values())
    held += [field for value in held for field in getattr(value, "__dict__", {}).values()]
    held += [site.f_globals.get(name) for name in site.f_code.co_names]
    if any(isinstance(value, Iterator) for value in held):
        raise _refusal(loops.SHARED_ITERATOR)
    iterations = recording.shared("iterations", collections.Counter[object])
    iterations[site, site.f_lasti] += 1
    if iterations[site, site.f_lasti] > loops.MOST_ITERATIONS:
        raise _refusal(loops.TOO_LONG)
    return True


def repeat(test: Any, body: Any, state: tuple[Any, ...]) -> Done:
    if not is_recording() or not state or not all(map(torch.is_tensor, state)):
        return ()
    return _capture(_traced.repeat, test, body, state)


def apply(function: Any, method: str, args: Any, kwargs: Any, dense: bool) -> Done:
    """Export reads numbers and masks rows by itself. Only what it cannot do goes to Dynamo."""
    if not is_recording():
        return ()
    try:
        return ((getattr(function, method) if method else function)(*args, **kwargs),)
    except exports.NEEDS_DATA:
        recording.drop_failed_call()
        is_used_up = any(isinstance(argument, Iterator) for argument in args)
        if is_used_up or not (
            done := _capture(_traced.apply, function, method, args, kwargs, dense)
        ):
            raise
        return done


def late(argument: Callable[[], object]) -> Done:
    """A message is written once, while export traces, when no tensor has a value yet."""
    return (assertion_text.without_data(argument),) if is_recording() else ()


def _capture_arms(function: Callable[..., Done], condition: object, *args: Any) -> Done:
    if (predicate := _predicate(condition)) is None:
        return ()
    site = _site()
    try:
        with exporting.minding_sizes(predicate, site.f_code.co_filename, site.f_lineno):
            return _capture(function, predicate, *args)
    except Refusal as refusal:
        raise _refusal(str(refusal)) from None


def _capture(function: Callable[..., Done], *args: Any) -> Done:
    before = recording.last_node()
    result = export_capture.capture(function, *args)
    if recording.has_assertion_after(before):
        _check_not_caught()
    site = _site()
    exporting.refuse_recorded_store(site.f_code.co_filename, site.f_lineno, before)
    return result


def _callers() -> list[types.FrameType]:
    """The frames outside the runtime and inside export, innermost first."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    inside = itertools.takewhile(lambda one: _module_of(one) != "torch.export._trace", stack)
    return [one for one in inside if not one.f_code.co_filename.startswith(frames.RUNTIME_FOLDER)]


def _module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _of_model() -> list[types.FrameType]:
    return [frame for frame in _callers() if not _module_of(frame).startswith("torch.")]


def _site() -> types.FrameType:
    """A model may consist of torch's own layers alone."""
    return (_of_model() or _callers())[0]


def _refusal(reason: str) -> ExportRefusal:
    site = _site()
    return ExportRefusal(site.f_code.co_filename, site.f_lineno, reason)


def _check_not_caught() -> None:
    if any(map(_may_catch, _of_model())):
        raise _refusal("a `try` or `with` around it would not see an exception from the graph")


def _may_catch(frame: types.FrameType) -> bool:
    """Whether an `except` covers the instruction that `frame` is running."""
    code, offset = dis.Bytecode(frame.f_code), frame.f_lasti
    steps = list(code)
    if sys.version_info < (3, 11):
        return any(s.opname == "SETUP_FINALLY" and s.offset < offset < s.argval for s in steps)
    # Each handler lies in the range of the next one out.
    entries, seen = vars(code)["exception_entries"], set()
    while offset not in seen:
        seen.add(offset)
        offset = next((e.target for e in entries if e.start <= offset < e.end), offset)
        opnames = [step.opname for step in steps if step.offset >= offset]
        if frames.handler_kind(opnames) == "except":
            return True
        if frames.handler_kind(opnames) == "with" and "suppress" in frame.f_code.co_names:
            return True
    return False
