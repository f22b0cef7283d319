"""Recomputation in eager mode, for the gradients that the compiled backward cannot give.

Eager mode gives gradients of gradients, and those with respect to one of the graph's own results.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from transpile.runtime._effects.markers import Modes
from transpile.runtime._graph import outlining
from transpile.runtime._graph.saved_state import State
from transpile.runtime._private import nodes, operators
from transpile.runtime._refusal import Refusal

Replace = Callable[[Tensor], Tensor]


class EagerGraph:
    """A copy of a graph, without its guards and messages. A backend may change the original."""

    def __init__(self, module: GraphModule, final_at: Mapping[int, Node]) -> None:
        """`final_at` has, by position of a result, the last node that makes or writes it."""
        graph, copies = Graph(), dict[Node, Node]()
        graph.output(graph.graph_copy(module.graph, copies))
        self._module = GraphModule(module, graph)
        ends = {position: copies[node] for position, node in final_at.items()}
        with contextlib.suppress(
            Refusal
        ):  # then so is the graph itself, or it needs no conditional
            replaced = outlining.outline_all(self._module)
            ends = {position: replaced.get(node, node) for position, node in ends.items()}
        for node in graph.nodes:
            node.meta = {}
            if node.target is operators.EFFECT:
                node.target = operators.new_token
        self._final_at, self._results = ends, nodes.results_of(graph)

    def run(self, inputs: Sequence[Any], replaced: Mapping[int, Replace]) -> Any:
        """`replaced` gives, by position of a result, what the rest is to use in its place."""
        steps = [(self._final_at[at], self._results[at], one) for at, one in replaced.items()]
        return _Replacing(self._module, steps).run(*inputs)


class _Replacing(Interpreter):
    def __init__(self, module: GraphModule, steps: list[tuple[Node, Node, Replace]]) -> None:
        super().__init__(module)
        self._steps = steps

    def run_node(self, n: Node) -> Any:
        env = self.env
        env[n] = super().run_node(n)
        for last, result, replace in self._steps:
            if last is n:  # Writes in place give the same tensor under several nodes.
                old, new = env[result], replace(env[result])
                env.update({node: new for node, value in env.items() if value is old})
        return env[n]


class Checkpoint:
    """The inputs of one call, and the state that the graph changes, from before it ran."""

    def __init__(self, inputs: list[Any], state: State, modes: Modes) -> None:
        self._inputs, self._modes, self._saved = inputs, modes, state.save(inputs)
        self._versions = self._current_versions()

    def is_intact(self) -> bool:
        return self._versions == self._current_versions()

    def _current_versions(self) -> list[int]:
        written = self._saved.tensors
        return nodes.versions(one for index, one in enumerate(self._inputs) if index not in written)

    def inputs(self, tracked: Mapping[int, Tensor]) -> list[Any]:
        """For a second run. They are detached, but for those that `tracked` gives by index."""
        inputs = [one.detach() if torch.is_tensor(one) else one for one in self._inputs]
        for index, tensor in tracked.items():
            inputs[index] = tensor
        for index, contents in self._saved.tensors.items():
            with torch.enable_grad():
                inputs[index] = inputs[index].clone()
            inputs[index].data.copy_(contents)
        return inputs

    @contextlib.contextmanager
    def as_before(self) -> Iterator[None]:
        with self._saved.same_draws(), self._modes.restored():
            yield

    def draws_alike(self, graph: EagerGraph, results: Mapping[int, Tensor]) -> bool:
        """Right after the call: whether eager mode would have drawn the same random numbers."""
        after = self._saved.generator_states()
        with self.as_before():
            again = graph.run(self.inputs({}), {})
            is_alike = all(map(torch.equal, after, self._saved.generator_states()))
        return is_alike and all(
            torch.allclose(again[position], result, rtol=1e-2, atol=1e-3, equal_nan=True)
            for position, result in results.items()
        )

    def gradients(
        self,
        graph: EagerGraph,
        given: Mapping[int, Tensor],
        indices: list[int],
        stops: Mapping[int, Tensor | None],
    ) -> Sequence[Tensor | None]:
        """Those of the inputs at `indices`, then those of the results at which it `stops`.

        Results go by position. A stop's tensor is what a gradient of a gradient is to reach.
        """
        starts = {index: _entry(self._inputs[index]) for index in indices}
        ends: dict[int, Tensor] = {}

        def stop(position: int, value: Tensor) -> Tensor:
            real = stops[position]
            ends[position] = _entry(value.detach().requires_grad_() if real is None else real)
            return ends[position]

        with self.as_before():
            results = graph.run(self.inputs(starts), {p: functools.partial(stop, p) for p in stops})
        return torch.autograd.grad(
            [results[position] for position in given],
            [*starts.values(), *map(ends.__getitem__, stops)],
            list(given.values()),
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )


def _entry(tensor: Tensor) -> Tensor:
    """A node at which a gradient can be taken without running the hooks of `tensor`."""
    with torch.enable_grad():
        return tensor.view_as(tensor) if tensor.layout == torch.strided else tensor.clone()
