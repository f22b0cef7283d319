"""Gradient gates for unused outputs, which must not reach the gradients of the others.

A compiled backward is fed zeros for them, and zero times an infinite derivative is NaN. So there is
a gate wherever the part of the graph that serves some results branches off from a larger part.
The same goes for what serves them only through a conditional edge.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from transpile.runtime._autograd import conditional_edges
from transpile.runtime._autograd.gradient_flow import Flow, union
from transpile.runtime._devices.host_reads import Flags
from transpile.runtime._graph.extra_outputs import Outputs
from transpile.runtime._private import nodes, terms
from transpile.runtime._private.autograd import GATE


class _Edge(NamedTuple):
    """A conditional one. It counts as a further result, which is in use if a gradient takes it."""

    bit: int
    served: int
    """What lies behind the node that it leads to."""
    condition: Node


class Gates:
    def __init__(self, outputs: Outputs, flow: Flow, results: Sequence[Node]) -> None:
        self._served: list[int] = []
        """For each gate, the results behind it, as bits."""
        edges: list[_Edge] = []
        served = _results_served(flow, results, edges)
        switches = self._insert(flow, served, _results_served(flow, results, None))
        needed, self._edges = union(self._served), list[tuple[int, int, int]]()
        for edge in reversed(edges):
            if needed & edge.bit:
                needed |= edge.served
                self._edges.insert(0, (edge.bit, edge.served, outputs.flag_of(edge.condition)))
        self.depend_on_flags = bool(self._edges)
        self.position = outputs.position_of(_stacked(outputs, switches)) if switches else None
        self._device = nodes.example(switches[0]).device if switches else None
        self._cached = functools.lru_cache(maxsize=64)(self._switches)

    def switches(self, differentiated: int, flags: Flags) -> torch.Tensor | None:
        """The gradient for the output at `position`, if any gate is to close."""
        for bit, served, flag in self._edges:
            differentiated |= bit if flags[flag] and served & differentiated else 0
        return self._cached(tuple([not served & differentiated for served in self._served]))

    def _switches(self, closed: tuple[bool, ...]) -> torch.Tensor | None:
        if not any(closed):
            return None
        # A blocking copy to a GPU would be a host-device sync.
        return torch.tensor(closed, dtype=torch.float32, device="cpu").to(
            self._device, non_blocking=True
        )

    def _insert(
        self, flow: Flow, served: dict[Node, int], on_any_call: dict[Node, int]
    ) -> list[Node]:
        gates: dict[tuple[object, ...], Node] = {}
        switches = []
        for node, results in sorted(served.items()):
            for source in node.all_input_nodes:
                memory = flow.memory[source]
                # A tensor may get its gradients only from a write.
                owner = memory if memory in served else flow.writers.get(memory, memory)
                own = served.get(owner, results)
                if (
                    own != results
                    and memory is not flow.memory[node]  # the gradient of a view is harmless
                    and source in flow.sources[node]
                    and source not in flow.written.get(node, ())
                    and _can_be_gated(source)
                    and not (
                        conditional_edges.is_on_rows(node)
                        and on_any_call[owner] == on_any_call[node]
                    )
                ):
                    key = source, results, memory in flow.writers and node
                    if key not in gates:
                        with node.graph.inserting_before(node):
                            pair = nodes.add(node.graph, GATE, source)
                            gates[key] = nodes.add(node.graph, operator.getitem, pair, 0)
                            switches.append(nodes.add(node.graph, operator.getitem, pair, 1))
                        self._served.append(results)
                    node.replace_input_with(source, gates[key])
        return switches


def _results_served(
    flow: Flow, results: Sequence[Node], edges: list[_Edge] | None
) -> dict[Node, int]:
    """It adds the conditional edges to `edges`, later ones first. With None it disregards them."""
    served: dict[Node, int] = {}
    for index, result in enumerate(results):
        for end in flow.ends_of(result):
            served[end] = served.get(end, 0) | 1 << index
    known: dict[tuple[int, Node], int] = {}
    for node, sources in reversed(flow.sources.items()):
        if node not in served:
            continue
        for source, condition in _edges(flow, node) or [(one, None) for one in sources]:
            own = served[node]
            if condition and edges is not None:
                if (own, condition) not in known:
                    edges.append(_Edge(1 << len(results) + len(edges), own, condition))
                    known[own, condition] = edges[-1].bit
                own = known[own, condition]
            served[source] = served.get(source, 0) | own
    return served


def _edges(flow: Flow, node: Node) -> list[tuple[Node, Node | None]]:
    """Each source with its condition, for a node that has conditional edges."""
    if condition := conditional_edges.condition_of_write(node):
        target = flow.sources_through(node, node.args[0])
        return [(source, None if source in target else condition) for source in flow.sources[node]]
    return [
        (source, condition)
        for at, condition in conditional_edges.conditions_of(node).items()
        for source in flow.sources_through(node, node.args[at])
    ]


def _can_be_gated(node: Node) -> bool:
    tensor = nodes.example(node)
    is_plain = torch.is_tensor(tensor) and tensor.layout == torch.strided
    return is_plain and not nodes.is_in_function_transform(node)


def _stacked(outputs: Outputs, switches: list[Node]) -> Node:
    graph, device = outputs.graph, nodes.example(switches[0]).device
    is_off = not torch.is_grad_enabled()
    with graph.inserting_before(graph.output_node()):
        if is_off:
            nodes.add(graph, nodes.SET_GRAD_ENABLED, True)
        stacked = terms.make(graph, torch.stack, [terms.of(node).to(device) for node in switches])
        if is_off:
            nodes.add(graph, nodes.SET_GRAD_ENABLED, False)
    return stacked.node  # type: ignore[no-any-return]
