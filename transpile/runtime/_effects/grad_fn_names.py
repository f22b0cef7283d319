"""Gives the copy of a tensor in a message the `grad_fn` that the tensor would show."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._private import backend_chain, nodes
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.trace import Trace

_of_inputs = contextvars.ContextVar[dict[str, str]]("grad_fn of inputs")


def name_of_step(trace: Trace, node: Node) -> tuple[str, Callable[[], str]]:
    """A description of a tensor's `grad_fn`, and a way to get its name as the graph runs."""
    example = nodes.example(node)
    traced = _shown_for(example)
    inputs = node.graph.find_nodes(op="placeholder")
    source = next((other.name for other in inputs if nodes.example(other) is example), None)
    if source is None or nodes.version(example):
        return traced, lambda: traced
    # No guard covers what made an input, so it may differ from call to call.
    shown = trace.shared("shown inputs", set[str])
    if not shown:
        backend_chain.wrap(trace, Stage.GRAD_FN_NAMES, functools.partial(_noting_inputs, shown))
    shown.add(source)
    return source, lambda: _of_inputs.get({}).get(source, traced)


def _noting_inputs(shown: set[str], module: GraphModule, compiled: Compiled) -> Compiled:
    placeholders = enumerate(module.graph.find_nodes(op="placeholder"))
    places = {node.name: at for at, node in placeholders if node.name in shown}

    def run(*inputs: Any) -> Any:
        token = _of_inputs.set({name: _shown_for(inputs[at]) for name, at in places.items()})
        try:
            return compiled(*inputs)
        finally:
            _of_inputs.reset(token)

    return run


def _shown_for(tensor: torch.Tensor) -> str:
    return "" if tensor.grad_fn is None else type(tensor.grad_fn).__name__


def copy(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """A copy that needs gradients, and that is a leaf if `name` is empty."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = tensor.detach().clone().requires_grad_()
        if not name:
            return leaf
        result: torch.Tensor = _step_for(name).apply(leaf)
    type(result.grad_fn).__name__ = name
    return result


@functools.cache
def _step_for(name: str) -> type[torch.autograd.Function]:
    """One class for each name, since a tensor shows the name of its step's class."""

    class Step(torch.autograd.Function):
        @staticmethod
        def forward(_: Any, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach()

    return Step
