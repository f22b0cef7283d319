"""How Dynamo represents NumPy's arrays, and the functions of libraries that it does not trace."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.ctx_manager import NullContextVariable

from transpile.runtime._private import guard_inputs, releases, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value

_HOLDERS = variables.NumpyVariable, variables.SkipFunctionVariable, variables.UserFunctionVariable


def callee(trace: Trace, function: Value, is_owner: Callable[[type | None], bool]) -> Any:
    """What a function from before the trace is, if Dynamo does not take it for torch's or Python's.

    A lookup that Dynamo has put off is made if `is_owner` holds for the type of its object.
    """
    if not (function := function.realize()).source:
        return None
    if lookup := releases.lookup_of(function):
        is_known = is_owner(values.type_of(lookup[0].realize()))
    elif not (is_known := type(function) is variables.UserMethodVariable):
        is_held = type(function) in (*_HOLDERS, variables.UserDefinedObjectVariable)
        return vars(function).get("value", vars(function).get("fn")) if is_held else None
    elif not str(function.fn.__module__).startswith(("random", "scipy.")):
        return None
    scope = guard_inputs.scope_of(trace)
    return (
        eval(function.source.name, scope, {"L": guard_inputs.locals_of(trace)})
        if is_known
        else None
    )


def is_numpys(function: Value) -> bool:
    """Whether it is one of NumPy's elementwise functions."""
    function = function.realize()
    return type(function) is variables.NumpyVariable and type(function.value).__name__ == "ufunc"


def array_of(trace: Trace, tensor: Value) -> Value:
    """A copy."""
    proxy = trace.output.create_proxy("call_method", "clone", (tensor.as_proxy(),), {})
    return variables.NumpyNdarrayVariable.create(trace.tx, proxy)


def array_method(function: Value) -> tuple[Value, str]:
    """The array and the name, if it is a method of one. Else the name is empty."""
    owner, name = releases.lookup_of(function.realize()) or (None, "")
    return owner, name if owner and values.is_array(owner.realize()) else ""


def idle_context(on_exit: Callable[[], None]) -> Value:
    """A context manager that leaves nothing in the graph."""
    return _IdleContext(on_exit)


class _IdleContext(NullContextVariable):
    def __init__(self, on_exit: Callable[[], None]) -> None:
        super().__init__()
        self._on_exit = on_exit

    def exit(self, tx: Any, *args: Value) -> Value:
        self._on_exit()
        return super().exit(tx, *args)


def is_global(owner: Value) -> bool:
    """Whether a store to it sets a module's global."""
    return isinstance(owner, variables.NewGlobalVariable | variables.PythonModuleVariable)


def tensor_arguments(trace: Trace) -> Iterator[tuple[types.CodeType, list[torch.Tensor]]]:
    """For each frame that is being traced, the fake tensors that its parameters now hold."""
    for tx in trace.frames():
        code = tx.f_code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        held = (tx.symbolic_locals.get(name) for name in names)
        known = (one.realize() for one in held if one is not None and one.is_realized())
        yield code, [values.example(one) for one in known if values.is_made_tensor(one)]
