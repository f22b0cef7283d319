"""Runs a graph a second time in eager mode, for the gradients that a compiled backward cannot give.

Those are gradients of gradients, and gradients with respect to one of the graph's own results.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from transpile.runtime import _effects
from transpile.runtime._private import operators
from transpile.runtime._repeating import Saved

Replacements = Mapping[int, Callable[[torch.Tensor], torch.Tensor]]
"""By position of a result: what the rest of the graph is to use in its place."""


class Recomputation:
    def __init__(self, module: GraphModule, modes: _effects.Modes) -> None:
        graph = copy.deepcopy(module.graph)  # a backend may change the original
        for node in graph.nodes:
            node.meta = {}
            if node.target is operators.EFFECT:
                node.target = operators.new_token
        self._module, self._modes = GraphModule(module, graph), modes

    def run(self, inputs: Sequence[Any], saved: Saved | None, replaced: Replacements) -> Any:
        with saved.same_draws() if saved else contextlib.nullcontext(), self._modes.restored():
            return _Replacing(self._module, replaced).run(*inputs)


class _Replacing(Interpreter):
    def __init__(self, module: GraphModule, replaced: Replacements) -> None:
        super().__init__(module)
        results: Any = module.graph.output_node().args[0]
        self._replaced = {results[position]: replace for position, replace in replaced.items()}

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        return self._replaced[n](value) if n in self._replaced else value
