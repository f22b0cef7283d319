"""The outputs that a graph gains for the Python wrapper around it."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node

from transpile.runtime._devices.host_reads import Reader, Scalars
from transpile.runtime._private import nodes


class Outputs(Scalars):
    reader: Reader
    """Once they are finished. It takes the graph's results."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__()
        self.module, self.graph = module, module.graph
        self.inputs: list[Node] = list(self.graph.find_nodes(op="placeholder"))
        self.nodes: list[Any] = nodes.results_of(self.graph)
        self.count = len(self.nodes)
        """How many of them Dynamo expects."""

    def position_of(self, node: Node) -> int:
        if node not in self.nodes:
            self.nodes.append(node)
        return self.nodes.index(node)

    def finish(self) -> None:
        output = self.graph.output_node()
        with self.graph.inserting_before(output):
            self.reader = self.pack(self.position_of)
        output.args = (tuple(self.nodes),)
        self.module.recompile()
