"""Runs a graph a second time in eager mode, for the gradients that a compiled backward cannot give.

Those are gradients of gradients, and gradients with respect to one of the graph's own results.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from transpile.runtime._private import operators

Replace = Callable[[torch.Tensor], torch.Tensor]
Replacements = Mapping[int, Replace]
"""By position of a result: what the rest of the graph is to use in its place."""


class Recomputation:
    def __init__(self, module: GraphModule, final_at: Mapping[int, str]) -> None:
        """`final_at` names, by position of a result, the last node that makes or writes it."""
        graph = copy.deepcopy(module.graph)  # a backend may change the original
        for node in graph.nodes:
            node.meta = {}
            if node.target is operators.EFFECT:
                node.target = operators.new_token
        self._module, self._final_at = GraphModule(module, graph), final_at

    def run(self, inputs: Sequence[Any], replaced: Replacements) -> Any:
        results: Any = self._module.graph.output_node().args[0]
        steps = [(self._final_at[at], results[at], replace) for at, replace in replaced.items()]
        return _Replacing(self._module, steps).run(*inputs)


class _Replacing(Interpreter):
    def __init__(self, module: GraphModule, steps: list[tuple[str, Node, Replace]]) -> None:
        super().__init__(module)
        self._steps = steps

    def run_node(self, n: Node) -> Any:
        env = self.env
        env[n] = super().run_node(n)
        for name, result, replace in self._steps:
            if name == n.name:  # Writes in place give the same tensor under several nodes.
                old, new = env[result], replace(env[result])  # type: ignore[arg-type]
                env.update({node: new for node, value in env.items() if value is old})
        return env[n]
