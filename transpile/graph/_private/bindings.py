"""Calls operators through torch's own Python functions, which parse arguments in half the time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from transpile.graph._private import fakes
from transpile.graph._private.schemas import schema_of

_HOMES = torch._C._VariableFunctions, torch._C._nn


class _Reached(Exception):
    pass


class _Stop(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Reached(func, repr(map_aggregate((args, kwargs or {}), _identity)))


def _identity(value: Any) -> Any:
    return ("tensor", id(value)) if isinstance(value, torch.Tensor) else value


def _reached_by(function: Callable[..., Any], args: Any, kwargs: Any) -> object:
    try:
        with _Stop():  # type: ignore[no-untyped-call]
            function(*args, **kwargs)
    except _Reached as reached:
        return reached.args
    except (TypeError, RuntimeError):
        pass
    return None


def call_directly(node: Node) -> None:
    """Only where the function is seen to reach the same overload with the same arguments."""
    schema = schema_of(node.target)
    if schema is None or schema.namespace != "aten":
        return
    tensors = fakes.tensors_in([fakes.value_of(source) for source in node.all_input_nodes])
    if not tensors or not schema.has_result or any(t.layout != torch.strided for t in tensors):
        return
    method = getattr(torch.Tensor, schema.name, None)
    with fakes.really():
        args, kwargs = fakes.meta_arguments(node)
        wanted = _reached_by(node.target, args, kwargs)  # type: ignore[arg-type]
        if not isinstance(wanted, tuple) or wanted[0] is not node.target:
            return
        if callable(method) and _reached_by(method, args, kwargs) == wanted:
            node.op, node.target = "call_method", schema.name
            return
        for function in (getattr(home, schema.name, None) for home in _HOMES):
            if function and _reached_by(function, args, kwargs) == wanted:
                node.target = function
                return
