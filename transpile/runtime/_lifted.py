"""What `lift` gives while Dynamo traces: a wrapper for the one operation that follows.

If the graph breaks at that operation, the wrapper is a real object, and does it in plain Python.
"""

from __future__ import annotations

import operator
import types
from typing import Any

from transpile.runtime._private import frames
from transpile.runtime._private.frames import is_tracing


def can_gain(value: object) -> bool:
    """Whether an operation on `value` could be one that reads a tensor."""
    is_function = isinstance(value, (types.BuiltinFunctionType, types.FunctionType))
    is_converter = value is bool or value is int or value is float
    return is_function or is_converter or isinstance(value, frames.Tensor)


class Lifted:
    @frames.never_compiled_alone
    def __init__(self, value: Any, method: str, dense: bool) -> None:
        self._value, self._method, self._dense = value, method, dense

    @frames.never_compiled_alone
    def __getattr__(self, name: str) -> Lifted:
        return Lifted(self._value, name, self._dense)

    @frames.never_compiled_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _apply(self._value, self._method, args, kwargs, self._dense)

    @frames.never_compiled_alone
    def __getitem__(self, index: Any) -> Any:
        return _apply(operator.getitem, "", (self._value, index), {}, self._dense)

    @frames.never_compiled_alone
    def __setitem__(self, index: Any, item: Any) -> None:
        _apply(self._value, "__setitem__", (index, item), {}, self._dense)

    @frames.never_compiled_alone
    def __contains__(self, item: Any) -> Any:
        return _apply(operator.contains, "", (self._value, item), {}, self._dense)


@frames.never_compiled_alone
def _apply(function: Any, method: str, args: Any, kwargs: Any, dense: bool) -> Any:
    if is_tracing():
        from transpile.runtime import _traced

        if done := _traced.apply(function, method, args, kwargs, dense):
            return done[0]
    elif frames.is_exporting():
        from transpile.runtime import _non_strict_export

        if done := _non_strict_export.apply(function, method, args, kwargs, dense):
            return done[0]
    return (getattr(function, method) if method else function)(*args, **kwargs)
