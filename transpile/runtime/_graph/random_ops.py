"""Finds a graph's random operators, and keeps their stream of random numbers."""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._devices import syncs
from transpile.runtime._graph import node_tags, original_graphs
from transpile.runtime._graph.extra_outputs import Outputs
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import backends, nodes, terms
from transpile.runtime._private.operators import EFFECT, RAND
from transpile.runtime._private.trace import Trace

_NAMES = (
    *("attention", "bernoulli", "binomial", "cauchy", "dirichlet", "dropout", "exponential"),
    *("fractional", "gamma", "geometric", "gru", "gumbel", "lstm", "multinomial", "normal"),
    *("poisson", "rand", "rnn", "rrelu", "uniform"),
)


def of(module: GraphModule) -> list[Node]:
    """The nodes that may draw, also inside higher-order operators."""
    return list(filter(may_draw, nodes.of_all_graphs(module)))


def are_all_eager(trace: Trace, module: GraphModule) -> bool:
    """Whether torch would have left each draw to eager mode, and there is one."""
    return bool(draws := of(module)) and all(map(original_graphs.of(trace).is_eager, draws))


def keep_eager_stream(trace: Trace, module: GraphModule) -> bool:
    """Inductor has a stream of its own, unless it is told otherwise."""
    is_own = backends.inductor_option(trace, "fallback_random") is False
    return not is_own or are_all_eager(trace, module)


def keep_cpu_stream(trace: Trace, module: GraphModule) -> None:
    """With its dropout on a GPU, torch alone skips the layers that eager mode skips."""
    if not any(map(node_tags.arms_of, module.graph.nodes)):
        return
    on_cpu = [node for node in of(module) if not syncs.is_on_accelerator(node)]
    is_eager, last = original_graphs.of(trace).is_eager, None
    if all(is_eager(node) and _is_plain_rand(node, module) for node in on_cpu):
        for node in on_cpu:
            like = nodes.example(node)
            node.target, node.args, node.kwargs = RAND, (last, list(like.shape), like.dtype), {}
            last = node


def _is_plain_rand(node: Node, module: GraphModule) -> bool:
    is_plain = not (node.all_input_nodes or nodes.needs_gradient(node))
    return node.target is torch.rand and node.graph is module.graph and is_plain


def give_out_unused(outputs: Outputs) -> None:
    """Keeps a draw whose only use was a condition, such as that of layerdrop at a rate of 0.

    A compiler drops an unused draw, and every later one would then differ.
    """
    graph = outputs.graph
    draws = [node for node in of(outputs.module) if node.graph is graph]
    if not draws:
        return
    ends = (n for n in graph.nodes if n.target is EFFECT or mutations.written_by_any([n]))
    used = nodes.ancestors([*filter(None, outputs.nodes), *ends])
    with graph.inserting_before(graph.output_node()):
        for draw in (terms.of(node) for node in draws if node not in used):
            if terms.is_tensor(draw):
                outputs.position_of(draw.detach().node)


def is_named_as_draw(name: str) -> bool:
    return any(word in name for word in _NAMES)


def may_draw(node: Node) -> bool:
    """The name spares most nodes a second run, and gives away those that cannot have one."""
    if not nodes.is_call(node) or nodes.is_higher_order(node):
        return False
    if "draws" not in node.meta:
        is_named = is_named_as_draw(nodes.name_of(node))
        calls = audit.calls_of(node) if is_named or nodes.is_operator(node) else []
        node.meta["draws"] = is_named if calls is None else any(map(audit.is_random, calls))
    return bool(node.meta["draws"])
