"""Variables for what Dynamo cannot wrap unless it knows where it came from."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import variables
from torch.utils._contextlib import _DecoratorContextManager

from transpile.runtime._private import values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value


def function_of(function: Callable[..., Any]) -> Value:
    return variables.UserFunctionVariable(function)  # type: ignore[arg-type]


def grad_mode_cells(trace: Trace, callee: Value) -> list[types.CellType]:
    """Those in which `@torch.no_grad()` or the like keeps itself, on a method without a source."""
    if (callee := callee.realize()).source:
        return []
    is_module = issubclass(kind := values.class_of_instance(callee), torch.nn.Module)
    function = getattr(kind, "forward", None) if is_module else values.python_function(callee)
    if getattr(function, "__code__", None) is not _DECORATED:
        return []
    cells = (cell for cell in function.__closure__ if cell not in trace.output.side_effects)  # type: ignore[union-attr]
    clone = _DecoratorContextManager.clone
    return [cell for cell in cells if getattr(cell.cell_contents, "__func__", None) is clone]


def track(cells: list[types.CellType], trace: Trace) -> None:
    for cell in cells:
        contents = variables.UserDefinedObjectVariable(cell.cell_contents)
        trace.output.side_effects.track_cell_existing(None, cell, contents)


_DECORATED = torch.no_grad()(lambda: None).__code__
