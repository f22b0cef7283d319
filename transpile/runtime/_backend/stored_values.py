"""Has Inductor realize a value that a graph break stored, where it would be costly to inline.

A table of cosines would be computed again for each head of each layer. A residual stream would
keep each of its terms in memory.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._graph import original_graphs
from transpile.runtime._operators import audit
from transpile.runtime._private import backends, breaks, nodes, realization
from transpile.runtime._private.trace import Trace

_ADDITIONS = operator.add, torch.add, "add"
_TRANSCENDENTAL = {"cos", "erf", "exp", "log", "log1p", "pow", "sigmoid", "sin", "tan", "tanh"}


def realize(trace: Trace) -> None:
    if backends.is_inductor(trace):
        breaks.last_of_all(trace, functools.partial(_realize, trace))


def _realize(trace: Trace, module: GraphModule) -> None:
    graph, graph_of = module.graph, original_graphs.of(trace).graph_of
    readers = {node: list(_broadcasting(node)) for node in _costly(module)}
    readers |= {node: list(node.users) for node in filter(_is_shared_sum, graph.nodes)}
    found = [n for n, own in readers.items() if any(graph_of(one) != graph_of(n) for one in own)]
    if found:
        realization.request(trace, found)


def _is_shared_sum(node: Node) -> bool:
    if not (node.target in _ADDITIONS and len(node.users) > 1) or nodes.needs_gradient(node):
        return False
    terms = [one for one in node.all_input_nodes if nodes.is_call(one)]
    return list(map(_size, terms)) == [_size(node)] * 2 and _size(node) > 1


def _costly(module: GraphModule) -> Iterator[Node]:
    """The results of a transcendental function, and what is made from them at the same size."""
    costly: set[Node] = set()
    for node in filter(nodes.is_call, module.graph.nodes):
        is_start = nodes.name_of(node).strip("_").removeprefix("r") in _TRANSCENDENTAL
        sizes = map(_size, costly.intersection(node.all_input_nodes))
        if (is_start or _size(node) in sizes) and _size(node) and not nodes.needs_gradient(node):
            costly.add(node)
            if audit.storages_of([node]).isdisjoint(audit.storages_of(node.all_input_nodes)):
                yield node


def _broadcasting(node: Node) -> Iterator[Node]:
    """The users, of `node` or of its views, whose results are larger."""
    for user in node.users:
        if _size(user) > _size(node):
            yield user
        elif audit.storages_of([user]) & audit.storages_of([node]):
            yield from _broadcasting(user)


def _size(node: Node) -> int:
    value = nodes.example(node)
    is_dense = torch.is_tensor(value) and nodes.is_plain_example(value)
    return nodes.likely_size(value.numel()) if is_dense else 0
