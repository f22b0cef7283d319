"""Hooks and nodes for writes to a weight that autograd must not see."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from transpile.runtime._private import hooks, nodes
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value


def replace_assignments(trace: Trace, assign: Callable[[Any, Value, Value], bool]) -> None:
    """Offers `assign` the frame, owner and value of each `owner.data = value`. False leaves it."""

    def store(handle: Any, frame: Any, instruction: Any) -> None:
        value, owner = frame.stack[-2:]
        if instruction.argval == "data" and assign(frame, owner.realize(), value.realize()):
            frame.popn(2)
        else:
            handle(frame, instruction)

    hooks.around_opcodes(trace, ["STORE_ATTR"], store)


def shape_at_entry(trace: Trace, placeholder: Node) -> Any:
    return trace.output.input_source_to_sizes_strides[placeholder.meta["grapharg"].source]["size"]


@contextlib.contextmanager
def gradients_off(graph: Graph) -> Iterator[None]:
    was_on = torch.is_grad_enabled()
    nodes.add(graph, nodes.SET_GRAD_ENABLED, False)
    with torch.no_grad():
        yield
    nodes.add(graph, nodes.SET_GRAD_ENABLED, was_on)
