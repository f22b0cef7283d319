"""`torch.autograd.grad` inside the graph, by torch's own switch, where that is exact."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._autograd.gradient_flow import Flow
from transpile.runtime._effects import eager_fallback
from transpile.runtime._graph import node_tags
from transpile.runtime._private import (
    backend_chain,
    hooks,
    nodes,
    unsupported_calls,
    values,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._unsupported import gradient_flags, substitution


def begin(trace: Trace) -> None:
    if unsupported_calls.TRACES_GRAD:
        hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    if not values.builtin_among(function, (torch.autograd.grad,)):
        return None
    return substitution.attempt(trace, functools.partial(_grad, function, args, kwargs))


def _grad(function: Value, args: list[Value], kwargs: dict[str, Value], trace: Trace) -> Value:
    if not substitution.is_in_main_graph(trace):
        raise Refusal("`autograd.grad` is called in an arm, an export, `vmap` or the like")
    options = substitution.arguments_of(torch.autograd.grad, args, kwargs)
    outputs, inputs = options.pop("outputs"), options.pop("inputs")
    may_give_none = bool(unsupported_calls.fixed(options["allow_unused"]))
    ends = _nodes_in(trace, inputs)
    behind = _differentiated(trace, _nodes_in(trace, outputs))
    for node in behind:
        _check(node, may_give_none)
    gradient_flags.make_leaves_real(trace)
    _fall_back_for_other_histories(trace, behind, ends)
    # torch refuses a result whose saved tensors are freed. Eager mode only refuses its `backward`.
    options["retain_graph"] = values.constant(True)
    with unsupported_calls.tracing_grad():
        return trace.call(function, outputs, inputs, **options)


def _nodes_in(trace: Trace, tensors: Value) -> list[Node]:
    return list(
        map(values.node_of, [tensors] if values.is_tensor(tensors) else trace.items(tensors))
    )


def _differentiated(trace: Trace, outputs: list[Node]) -> set[Node]:
    """The nodes that the gradient goes through."""
    flow = Flow(trace.graph, _is_leaf)
    ends = [end for output in outputs for end in flow.ends_of(output)]
    return nodes.ancestors(ends, sources=flow.sources.__getitem__)


def _is_leaf(node: Node) -> bool:
    """Also one that the graph makes."""
    is_own = any(one.requires_grad and one.is_leaf for one in nodes.tensors_of([node]))
    return is_own or (not nodes.is_call(node) and nodes.needs_gradient(node))


def _check(node: Node, may_give_none: bool) -> None:
    """A traced `autograd.Function`, for one, loses its second derivative without an error."""
    is_foreign = nodes.is_operator(node) and not str(node.target).startswith("aten.")
    if is_foreign:
        raise Refusal(f"`autograd.grad` goes through `{nodes.name_of(node)}`")
    if may_give_none and node_tags.is_select(node):
        raise Refusal("whether `autograd.grad` gives None may depend on an arm")


def _fall_back_for_other_histories(trace: Trace, behind: set[Node], ends: list[Node]) -> None:
    """Dynamo guards neither on what an input was computed from, nor on its hooks."""
    given = [node for node in behind if node.op == "placeholder" and nodes.example(node).is_leaf]
    data = [node for node in given if not isinstance(nodes.example(node), torch.nn.Parameter)]

    def wrap(module: GraphModule, compiled: Compiled) -> Compiled:
        placeholders = list(enumerate(module.graph.find_nodes(op="placeholder")))
        leaves = [at for at, node in placeholders if node in data]
        asked = [at for at, node in placeholders if node in ends]

        def run(*inputs: Any) -> Any:
            has_hooks = any(unsupported_calls.has_hooks(inputs[at]) for at in asked)
            is_alike = all(inputs[at].is_leaf for at in leaves) and not has_hooks
            return compiled(*inputs) if is_alike else None

        return run

    eager_fallback.allow_none(trace)
    backend_chain.wrap(trace, Stage.EAGER_FALLBACK, wrap)
