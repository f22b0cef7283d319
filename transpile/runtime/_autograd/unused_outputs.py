"""Gradient gates for unused outputs, which must not reach the gradients of the others.

A compiled backward is fed zeros for them, and zero times an infinite derivative is NaN. So there is
a gate wherever the part of the graph that serves some results branches off from a larger part.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from transpile.runtime._autograd.gradient_flow import Flow
from transpile.runtime._graph.extra_outputs import Outputs
from transpile.runtime._private import nodes, terms
from transpile.runtime._private.autograd import GATE


class Gates:
    def __init__(self, outputs: Outputs, flow: Flow, results: Sequence[Node]) -> None:
        self._served: list[int] = []
        """For each gate, the results behind it, as bits."""
        switches = self._insert(flow, _results_served(flow, results))
        self.position = outputs.position_of(_stacked(outputs, switches)) if switches else None
        self._device = nodes.example(switches[0]).device if switches else None
        self.switches = functools.lru_cache(maxsize=64)(self._switches)

    def _switches(self, differentiated: int) -> torch.Tensor | None:
        """The gradient for the output at `position`, if any gate is to close."""
        closed = [not served & differentiated for served in self._served]
        if not any(closed):
            return None
        return torch.tensor(closed, dtype=torch.float32, device=self._device)

    def _insert(self, flow: Flow, served: dict[Node, int]) -> list[Node]:
        gates: dict[tuple[object, ...], Node] = {}
        switches = []
        for node, results in sorted(served.items()):
            for source in node.all_input_nodes:
                memory = flow.memory[source]
                # A tensor may get its gradients only from a write.
                own = served.get(memory, served.get(flow.writers.get(memory, memory), results))
                if (
                    own != results
                    and memory is not flow.memory[node]  # the gradient of a view is harmless
                    and source in flow.sources[node]
                    and source not in flow.written.get(node, ())
                    and _can_be_gated(source)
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


def _results_served(flow: Flow, results: Sequence[Node]) -> dict[Node, int]:
    served: dict[Node, int] = {}
    for index, result in enumerate(results):
        for end in flow.ends_of(result):
            served[end] = served.get(end, 0) | 1 << index
    for node, sources in reversed(flow.sources.items()):
        for source in sources if node in served else ():
            served[source] = served.get(source, 0) | served[node]
    return served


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
