"""Sees the stores that make leaf tensors, and changes their flags in a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from transpile.runtime._private import hooks, patches, releases, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value

TENSOR_TYPES = (torch.Tensor, *torch._tensor_classes)


def replace_stores(
    trace: Trace, name: str, replace: Callable[[Trace, Value, Value], Value | None]
) -> None:
    """Offers `replace` the owner and the value of each store to `name`. None leaves it."""

    def store(handle: Any, frame: Any, instruction: Any) -> None:
        at, (value, owner) = Trace(frame, is_site=False), frame.stack[-2:]
        if instruction.argval == name and replace(at, owner.realize(), value) is not None:
            frame.popn(2)
        else:
            handle(frame, instruction)

    hooks.around_opcodes(trace, ["STORE_ATTR"], store)


def set_flag(trace: Trace, tensor: Value, flag: bool) -> None:
    """Each variable keeps a copy of `requires_grad`, and a no-op cast makes another variable."""

    def update(value: Value) -> None:
        if values.is_made_tensor(value):
            value.requires_grad = values.example(value).requires_grad

    values.example(tensor).requires_grad_(flag)
    held = [one for tx in trace.frames() for one in (*tx.stack, *tx.symbolic_locals.values())]
    held += [tensor, *trace.output.input_source_to_var.values()]
    releases.visit(update, held, trace.output.side_effects)


def mark_as_parameter(tensor: Value) -> None:
    tensor.class_type = torch.nn.Parameter


def rebind(old: Value, new: Value) -> Value:
    """Makes each name of the tensor `old` stand for `new`."""
    own = {name: getattr(old, name) for name in ("mutation_type", "source")}
    old.__dict__.update(new.__dict__ | own)
    return old


def real_input(node: torch.fx.Node) -> torch.Tensor:
    return node.meta["grapharg"].example  # type: ignore[no-any-return]


def compile_graph_under(
    trace: Trace, context: Callable[[], contextlib.AbstractContextManager[object]]
) -> None:
    """Unlike a link of the backend chain, it is also around the finalizers."""

    def call_graph(compile_graph: Any, *args: Any, **kwargs: Any) -> Any:
        with context():
            return compile_graph(*args, **kwargs)

    patches.CALL_GRAPH.wrap(trace.output, call_graph)
