"""Gradient reachability in the graph that export records.

Any float input may need a gradient once the program runs, whatever it needed during export.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from transpile.runtime._graph import node_tags
from transpile.runtime._operators import audit
from transpile.runtime._private import nodes, recorded_nodes
from transpile.runtime._private.recorded_nodes import memory_of

# Their backward pass turns zeros into zeros, whatever values they were given.
_KEEP_ZEROS = audit.names("""
    _to_copy add alias broadcast_tensors cat chunk clamp clamp_max clamp_min clip clone concat
    constant_pad_nd contiguous copy cumsum diagonal dropout embedding expand expand_as fill flatten
    flip gather getitem index index_put index_select masked_fill mean movedim narrow neg numpy_T pad
    permute relu repeat reshape reshape_as roll rsub select slice split split_with_sizes squeeze
    stack sub sum t to transpose tril triu type_as unbind unflatten unsqueeze view view_as where
    zero _add_batch_dim _remove_batch_dim
""")


def name_of(node: Node) -> str:
    """The same for an operator's overloads and its form in place."""
    target = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(target, "__name__", target)).removesuffix("_")


def is_inexact(node: Node) -> bool:
    """Whether it gives a tensor of a type that can have a gradient."""
    return any(map(nodes.is_inexact, nodes.tensors_in(recorded_nodes.held_by(node))))


def keeps_zeros(node: Node) -> bool:
    """Whether a zero gradient can never become NaN in `node`."""
    if name_of(node) in ("mul", "div") and isinstance(factor := node.args[1], int | float):
        return math.isfinite(factor) and factor != 0
    return not nodes.is_call(node) or name_of(node) in _KEEP_ZEROS


def subgraphs_of(node: Node) -> list[GraphModule]:
    fetched = (recorded_nodes.fetched_by(n) for n in node.all_input_nodes if n.op == "get_attr")
    return [module for module in fetched if isinstance(module, GraphModule)]


def draws(node: Node) -> bool:
    if inner := subgraphs_of(node):
        return any(draws(one) for module in inner for one in module.graph.nodes)
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = recorded_nodes.arguments_of(node)
    return all(given.get(name, True) for name in ("train", "training", "dropout_p"))


class Flow:
    """A set of nodes is an int here, with one bit for each."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.sources: dict[Node, list[Node]] = {}
        """For each node that may need a gradient, those to which it passes it on."""
        self.modes: dict[Node, object] = {}
        self.writers: dict[object, list[Node]] = collections.defaultdict(list)
        self._bits: dict[Node, int] = {}
        self._sure: dict[Node, int] = {}
        is_on, autocasts = True, list[object]()
        for node in graph.nodes:
            if node.target is nodes.SET_GRAD_ENABLED:  # export drops a switch to its own mode
                is_on = bool(node.args[0]) or not torch.is_grad_enabled()
            elif node.target in nodes.AUTOCAST_SWITCHES:
                is_entry = node.target is nodes.AUTOCAST_SWITCHES[0]
                autocasts = [*autocasts, node.args] if is_entry else autocasts[:-1]
            self.modes[node] = is_on, autocasts
            self._add(node, is_on)
            for storage in memory_of(*recorded_nodes.written_by(node)):
                self.writers[storage].append(node)

    def _add(self, node: Node, is_on: bool) -> None:
        if not is_inexact(node):
            return
        name = name_of(node)
        inputs = [] if name == "detach" else audit.differentiable_inputs(node, name)
        sources = self.behind(inputs if is_on else recorded_nodes.written_by(node))
        if sources or node.op == "placeholder":
            self.sources[node], self._bits[node] = sources, 1 << len(self._bits)
            self._sure[node] = self._bits[node] | self._surely_behind(node)

    def behind(self, inputs: Iterable[Node]) -> list[Node]:
        """Those of `inputs` that may need gradients, and what has been written into them so far."""
        found = []
        for source in inputs:
            memory = memory_of(source) if name_of(source) != "detach" else ()
            found += [source, *(w for storage in memory for w in self.writers.get(storage, ()))]
        return [node for node in dict.fromkeys(found) if node in self.sources]

    def _surely_behind(self, node: Node) -> int:
        first: Any = node.args[0] if node.args else None
        if node.target is operator.getitem and first.target is nodes.COND:
            sides = [self.surely(sure) for _, sure in operands_behind(first, node.args[1])]
        elif node_tags.is_select(node):
            sides = [self.surely(self.behind([side])) for side in node.args[1:]]  # type: ignore[list-item]
        elif isinstance(first, list | tuple) and not torch.is_tensor(recorded_nodes.held_by(node)):
            return 0  # as in `broadcast_tensors`, each result may lead back to one input only
        else:
            return self.surely(self.sources[node])
        return sides[0] & sides[1]

    def surely(self, starts: Iterable[Node]) -> int:
        """What a gradient reaches from `starts`, whichever arms are taken."""
        return functools.reduce(operator.or_, (self._sure.get(node, 0) for node in starts), 0)

    def has(self, found: int) -> Callable[[Node], bool]:
        """A tuple never counts, as the gradient may reach only another of its items."""
        return lambda node: bool(found & self._bits[node]) and torch.is_tensor(
            recorded_nodes.held_by(node)
        )

    def reached(
        self, starts: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False
    ) -> set[Node]:
        return nodes.ancestors(
            starts, lambda node: node not in self.sources or stop(node), self.sources.__getitem__
        )

    def ends(self) -> list[Node]:
        """Where a caller can start a backward pass: the results, and inputs that are written."""
        inputs = self.graph.find_nodes(op="placeholder")
        written = [node for node in inputs if memory_of(node) & self.writers.keys()]
        return self.behind([*self.graph.output_node().all_input_nodes, *written])


def operands_behind(cond: Node, item: Any) -> list[tuple[list[Node], list[Node]]]:
    """For each branch, the operands that a gradient of one result may reach, and surely does."""
    found = []
    for branch in subgraphs_of(cond):
        flow, operands = Flow(branch.graph), list[Any](cond.args[3])  # type: ignore[arg-type]
        result = flow.behind([nodes.results_of(branch.graph)[item]])
        reached, is_sure = flow.reached(result), flow.has(flow.surely(result))
        pairs = zip(branch.graph.find_nodes(op="placeholder"), operands, strict=True)
        used = [(inner, outer) for inner, outer in pairs if inner in reached]
        found.append(([o for _, o in used], [o for inner, o in used if is_sure(inner)]))
    return found
