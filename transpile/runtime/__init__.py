"""What rewritten code calls.

Outside `torch.compile` each function is the Python construct that it replaced. While Dynamo traces,
it puts the construct into the graph if that is exact, and otherwise breaks the graph as the
original did.

Rewritten source stays in people's repositories for years, so these names and signatures are fixed.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from transpile.runtime import _lifted
from transpile.runtime._effects import call_stack
from transpile.runtime._private import frames
from transpile.runtime._private.frames import is_exporting, is_tracing

__all__ = [
    *("ahead", "both", "defer", "either", "guard", "holds", "late", "lift", "negate", "repeat"),
    *("surely", "unless", "when", "where"),
]

_T = TypeVar("_T")
_P = ParamSpec("_P")

# `_traced` is imported inside the functions: it loads Dynamo, which eager programs never need.
# So does `_non_strict_export`, which stands in for it where export runs the Python code itself.


@frames.never_compiled_alone
def where(
    condition: object,
    then: Callable[..., _T],
    otherwise: Callable[..., _T],
    /,
    *operands: object,
    caches: Sequence[str] = (),
) -> _T:
    """`then(*operands) if condition else otherwise(*operands)`.

    `caches` has no effect. Source that the first release rewrote passes it.
    """
    if selected := _select(condition, then, otherwise, operands):
        return selected[0]  # type: ignore[no-any-return]
    return then(*operands) if condition else otherwise(*operands)


@frames.never_compiled_alone
def when(condition: object, arm: Callable[..., _T], /, *state: object) -> _T:
    """`arm(*state)` if `condition`, and else the state as it is: None, one value or a tuple."""
    if selected := _select(condition, arm, _unchanged, state):
        return selected[0]  # type: ignore[no-any-return]
    return arm(*state) if condition else cast(_T, _unchanged(*state))


@frames.never_compiled_alone
def unless(condition: object, arm: Callable[..., _T], /, *state: object) -> _T:
    """`when(not condition, arm, *state)`."""
    if selected := _select(condition, _unchanged, arm, state):
        return selected[0]  # type: ignore[no-any-return]
    return cast(_T, _unchanged(*state)) if condition else arm(*state)


@frames.never_compiled_alone
def both(first: object, /, *rest: Callable[[], object]) -> Any:
    """Has the truth of `first and rest[0]() and ...`."""
    return _connect(first, rest, True)


@frames.never_compiled_alone
def either(first: object, /, *rest: Callable[[], object]) -> Any:
    """Has the truth of `first or rest[0]() or ...`."""
    return _connect(first, rest, False)


@frames.never_compiled_alone
def negate(condition: object, /) -> Any:
    """Has the truth of `not condition`."""
    if is_tracing():
        from transpile.runtime import _traced

        if negated := _traced.negate(condition):
            return negated[0]
    elif is_exporting() and (negated := _non_strict().negate(condition)):
        return negated[0]
    return False if condition else True  # noqa: SIM211 - Dynamo gives up on a frame with `not`


@frames.never_compiled_alone
def surely(stopped: object, /) -> bool:
    """The truth of a loop's stop flag. While tracing, False if it depends on a tensor."""
    if is_tracing():
        from transpile.runtime import _traced

        if known := _traced.surely(stopped):
            return known[0]  # type: ignore[no-any-return]
    elif is_exporting() and _non_strict().may_go_on(stopped):
        return False
    return True if stopped else False  # noqa: SIM210 - Dynamo gives up on `bool`


@frames.never_compiled_alone
def repeat(
    test: Callable[..., object], body: Callable[..., tuple[Any, ...]], /, *state: Any
) -> tuple[Any, ...]:
    """`while test(*state): state = body(*state)`, and then `state`."""
    if is_tracing():
        from transpile.runtime import _traced

        if final := _traced.repeat(test, body, state):
            return final[0]  # type: ignore[no-any-return]
    elif is_exporting():
        if final := _non_strict().repeat(test, body, state):
            return final[0]  # type: ignore[no-any-return]
    elif frames.is_compiler_watching():  # Dynamo gave up on the original loop too
        frames.never_compiled_alone(test)
        frames.never_compiled_alone(body)
    while test(*state):
        state = body(*state)
    return state


@frames.never_compiled_alone
def lift(value: _T, /, *, dense: bool = False) -> _T:
    """`value`. The call, lookup or `in` test that follows stays in the graph if it can.

    With `dense`, masked rows may go through heavy work, which is then done on all rows.
    """
    if is_tracing():
        from transpile.runtime import _traced

        if _traced.lift(value) and _lifted.can_gain(value):
            return cast(_T, _lifted.Lifted(value, "", dense))
    elif is_exporting() and _non_strict().is_recording() and _lifted.can_gain(value):
        return cast(_T, _lifted.Lifted(value, "", dense))
    return value


@frames.never_compiled_alone
def ahead(value: _T, /) -> _T:
    """`value`. From here on, what Python reads from the call's inputs is read ahead of a graph."""
    if is_tracing():
        from transpile.runtime import _traced

        _traced.ahead()
    return value


@frames.never_compiled_alone
def guard(
    failed: object,
    error: Callable[[], BaseException | type[BaseException]],
    /,
    *,
    on_device: bool = False,
) -> None:
    """`if failed: raise error()`. With `on_device`, a graph asserts instead, without waiting."""
    if is_tracing():
        from transpile.runtime import _traced

        if _traced.guard(failed, error, False, on_device):
            return
    elif is_exporting() and _non_strict().guard(failed, error, False):
        return
    if failed:
        raise _message(error)


@frames.never_compiled_alone
def holds(
    condition: object, message: Callable[[], object] | None = None, /, *, on_device: bool = False
) -> bool:
    """Runs `assert condition, message()` and returns True."""
    if is_tracing():
        from transpile.runtime import _traced

        if _traced.guard(condition, message, True, on_device):
            return True
    elif is_exporting() and _non_strict().guard(condition, message, True):
        return True
    if condition:
        return True
    raise AssertionError() if message is None else AssertionError(_message(message))


@frames.never_compiled_alone
def defer(function: Callable[_P, object], /) -> Callable[_P, object]:
    """Stands for `print`, `warnings.warn` or a logger's method, whose result must be unused."""
    if is_tracing():
        return functools.partial(_write, function)
    if (
        function is print
        or call_stack.is_muted(function)
        or not call_stack.is_near_arm(sys._getframe(1))
    ):
        return function
    call = _write if frames.is_compiler_watching() else call_stack.call_from_arm
    return functools.partial(call, function)


@frames.never_compiled_alone
def late(argument: Callable[[], _T], /) -> _T:
    """`argument()`, as a part of a deferred call. A graph evaluates it when it runs."""
    if is_tracing():
        return cast(_T, _Late(argument))
    if is_exporting() and (shown := _non_strict().late(argument)):
        return shown[0]  # type: ignore[no-any-return]
    return _message(argument)


@frames.never_compiled_alone
def _non_strict() -> Any:
    from transpile.runtime import _non_strict_export

    return _non_strict_export


@frames.never_compiled_alone
def _select(
    condition: object, then: Callable[..., Any], otherwise: Callable[..., Any], operands: object
) -> tuple[Any, ...]:
    """The result, if both arms went into a graph. Empty if Python is to run one of them."""
    if is_tracing():
        from transpile.runtime import _traced

        return _traced.where(condition, then, otherwise, operands)
    if is_exporting():
        return _non_strict().where(condition, then, otherwise, operands)  # type: ignore[no-any-return]
    if frames.is_compiler_watching():
        frames.prepare_fallback(sys._getframe(2), then, otherwise)
    return ()


@frames.never_compiled_alone
def _unchanged(*state: object) -> object:
    return state if len(state) > 1 else state[0] if state else None


@frames.never_compiled_alone
def _connect(value: object, rest: Sequence[Callable[[], object]], is_and: bool) -> object:
    if not is_tracing() and frames.is_compiler_watching():
        frames.prepare_fallback(sys._getframe(2), *rest)
    for operand in rest:
        if is_tracing():
            from transpile.runtime import _traced

            if joined := _traced.connect(value, operand, is_and):
                value = joined[0]
                continue
        elif is_exporting() and (joined := _non_strict().connect(value, operand, is_and)):
            value = joined[0]
            continue
        is_true = True if value else False  # noqa: SIM210 - Dynamo gives up on `bool`
        if is_true != is_and:
            return is_true
        value = operand()
    return value


class _Late:
    def __init__(self, thunk: Callable[[], Any]) -> None:
        self.thunk = thunk

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.thunk()(*args, **kwargs)


@frames.never_compiled_alone
def _write(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    if is_tracing():
        from transpile.runtime import _traced

        if _traced.write(function, args, kwargs, _Late):
            return
    # The arguments may have been traced even if this call is not. Before Python 3.12 a
    # comprehension is a frame, which Dynamo would compile.
    positional, named = [], {}
    for value in args:
        positional.append(_evaluated(value))
    for name, value in kwargs.items():
        named[name] = _evaluated(value)
    if is_tracing():
        function(*positional, **named)
    else:
        call_stack.call_from(
            frames.stack_from(sys._getframe()), _evaluated(function), positional, named
        )


@frames.never_compiled_alone
def _evaluated(argument: Any) -> Any:
    return _message(argument.thunk) if isinstance(argument, _Late) else argument


@frames.never_compiled_alone
def _message(thunk: Callable[[], _T]) -> _T:
    if not is_tracing() and frames.is_compiler_watching():
        frames.never_compiled_alone(thunk)  # formatting a tensor would only break the graph again
    return thunk()
