"""Recognises callees that Dynamo restricts, and lifts a restriction for one call."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.source import AttrSource
from torch._dynamo.utils import guard_if_dyn

from transpile.runtime._private import releases, values
from transpile.runtime._private.supported import RELEASE
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value

TRACES_GRAD = RELEASE >= (2, 13)
"""Earlier, AOTAutograd cannot take a leaf that the graph makes."""


def tensor_method(function: Value) -> tuple[Value, str]:
    """The receiver and the method's name, which is empty if `function` is no tensor's method."""
    owner, name = releases.lookup_of(function.realize()) or (function, "")
    return (owner.realize(), name) if name and values.is_tensor(owner.realize()) else (None, "")


def is_operator(function: Value) -> bool:
    return isinstance(function.realize(), variables.TorchInGraphFunctionVariable)


def is_apply(function: Value) -> bool:
    """Of an `autograd.Function`."""
    owner, name = releases.lookup_of(function.realize()) or (function, "")
    return name == "apply" and isinstance(owner.realize(), variables.AutogradFunctionVariable)


def imported(trace: Trace, member: type) -> Value:
    """Dynamo builds an instance only of a class that it can guard on."""
    source = AttrSource(trace.tx.import_source(member.__module__), member.__name__)
    return variables.VariableTracker.build(trace.tx, member, source)


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor.retains_grad)


def fixed(value: Value) -> Any:
    """The constant that an argument is. A number that may change is guarded on."""
    return guard_if_dyn(value.realize())


def tracing_grad() -> contextlib.AbstractContextManager[object]:
    """Inside, Dynamo takes `torch.autograd.grad` into the graph."""
    return torch._dynamo.config.patch(trace_autograd_ops=True)  # type: ignore[no-any-return]


def is_in_torchs_own_code(trace: Trace) -> bool:
    return str(trace.output.current_tx.f_globals.get("__name__")).startswith("torch._")
