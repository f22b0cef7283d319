"""A graph as text, one call to a line."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.graph._private import fakes
from transpile.graph._private.schemas import schema_of
from transpile.graph.editing.purity import is_backward

_SHORT = {"bfloat": "bf", "complex": "c", "float": "f", "uint": "u", "int": "i"}
# The result's type says as much.
_IMPLIED = {"device", "dtype", "layout", "pin_memory"}


def listing(module: GraphModule) -> str:
    return "\n".join(_lines(module, "  "))


def _lines(module: GraphModule, indent: str) -> Iterator[str]:
    is_in_backward = False
    for node in module.graph.nodes:
        if is_backward(node) and not is_in_backward and not node.name.startswith("copy_"):
            is_in_backward = True
            yield f"{indent}# backward"
        kind = _type(fakes.value_of(node))
        head = f"{indent}{node.name}: {kind}" if kind else f"{indent}{node.name}"
        if node.op == "output":
            yield f"{indent}return {', '.join(map(str, fakes.leaves(node.args)))}"
        elif node.op == "placeholder":
            yield f"{head} = input"
        elif node.op != "get_attr":
            yield f"{head} = {_call(node)}" if node.users or kind else f"{indent}{_call(node)}"
        elif isinstance(held := operator.attrgetter(str(node.target))(module), GraphModule):
            yield f"{indent}{node.name}:"
            yield from _lines(held, indent + "  ")
        else:
            yield f"{head} = constant"


def _call(node: Node) -> str:
    schema = schema_of(node.target)
    name = getattr(node.target, "__name__", str(node.target))
    if schema:
        name = schema.name if schema.namespace == "aten" else f"{schema.namespace}.{schema.name}"
    implied = _IMPLIED if fakes.value_of(node) is not None else ()
    named = (f"{key}={value!r}" for key, value in node.kwargs.items() if key not in implied)
    return f"{name}({', '.join([*map(repr, node.args), *named])})"


def _type(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(_type(item) or 'None' for item in value)})"
    if not isinstance(value, torch.Tensor):
        return "" if value is None else str(value)
    dtype = str(value.dtype).removeprefix("torch.")
    for long, short in _SHORT.items():
        dtype = dtype.replace(long, short)
    device = "" if value.device.type == "cpu" else f"@{value.device}"
    return f"{dtype}[{', '.join(map(str, value.shape))}]{device}"
