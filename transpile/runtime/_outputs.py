"""What a graph gives out beyond its results, for the Python code around it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._private import nodes, terms

Flags = tuple[bool, ...]


class Outputs:
    def __init__(self, module: GraphModule) -> None:
        self.module, self.graph = module, module.graph
        self.inputs: list[Node] = list(self.graph.find_nodes(op="placeholder"))
        self.nodes: list[Any] = nodes.results_of(self.graph)
        self.count = len(self.nodes)
        """How many of them Dynamo expects."""
        self._predicates: dict[Node, int] = {}
        self.flag_positions: list[int] = []

    def position_of(self, node: Node) -> int:
        if node not in self.nodes:
            self.nodes.append(node)
        return self.nodes.index(node)

    def flag_of(self, predicate: Node) -> int:
        """Where `read_flags` puts the value of a 0-d boolean tensor."""
        return self._predicates.setdefault(predicate, len(self._predicates))

    def finish(self) -> None:
        output = self.graph.output_node()
        if self._predicates:
            # One tensor, so that reading them waits once, and not at all if all are on the CPU.
            devices = [nodes.example(predicate).device for predicate in self._predicates]
            device = next((d for d in devices if d.type != "cpu"), devices[0])
            with self.graph.inserting_before(output):
                flags = torch.stack([terms.of(node).to(device) for node in self._predicates])
            self.flag_positions.append(self.position_of(flags.node))  # type: ignore[attr-defined]
        output.args = (tuple(self.nodes),)
        self.module.recompile()


def read_flags(positions: Sequence[int], results: Sequence[Any]) -> Flags:
    return tuple(results[positions[0]].tolist()) if positions else ()
