"""Decides what stands between a compiled graph and autograd, and works out each call's edges.

A compiler makes one autograd node of a graph, with an edge from every result to every input. That
is right only while the graph's gradients all come together, and all go everywhere.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from transpile.runtime import _draws, _effects, _repeating, _segments
from transpile.runtime._flow import Flow, Reach
from transpile.runtime._outputs import Flags, Outputs
from transpile.runtime._private import nodes, surroundings
from transpile.runtime._private.trace import Trace
from transpile.runtime._pruning import Gates
from transpile.runtime._recomputing import Recomputation
from transpile.runtime._refusal import Refusal


class Result(NamedTuple):
    """Where the gradient of one result goes, on one call."""

    groups: list[int]
    earlier: list[int]
    """The results that it passes on the way."""
    saving: int
    """The nodes on the way that free their saved tensors, as bits."""


class Edges(NamedTuple):
    groups: list[list[int]]
    """The inputs, in groups that the same results reach."""
    results: dict[int, Result]
    """For those that reach any input, earlier ones first."""


class Wiring:
    """Results are counted among those that may have gradients. `positions` says which they are."""

    def __init__(self, trace: Trace, outputs: Outputs, flow: Flow, written: list[Node]) -> None:
        segments = _segments.of(trace)
        places = {node: at for at, node in enumerate(outputs.nodes) if flow.ends_of(node)}
        results = sorted(places)
        self.positions = [outputs.nodes.index(node) for node in results]
        self.inputs = [at for at, node in enumerate(outputs.inputs) if node in flow.sources]
        self._input_bits = [flow.bits[outputs.inputs[at]] for at in self.inputs]

        self.state = _repeating.State(outputs.module, written)
        self.has_compiled_draws = not all(map(segments.is_eager, _draws.of(outputs.module)))
        crossing = [node for node in results if _crosses_break(node, flow, segments)]
        self._crossing = {results.index(node): flow.bits[node] for node in crossing}
        watched = flow.set_of(crossing) | sum(self._input_bits)
        self._reach = Reach(flow, results, watched, outputs.flag_of)
        self._saving = flow.saving_tensors() if len(results) > 1 else -1
        self.edges = functools.lru_cache(maxsize=256)(self._edges)

        has_eager_result = any(map(segments.is_eager, results))
        self.may_recompute = has_eager_result or (bool(crossing) and not self.has_compiled_draws)
        """Whether `torch.compile` would have allowed what only a second run can give."""
        is_joined = len({segments.graph_of(n) for n in flow.sources if nodes.is_call(n)}) > 1
        is_joined |= not segments.ends  # it is not known where the breaks were
        self.must_isolate = (
            self._reach.depends_on_arms
            or self.may_recompute
            or (is_joined and not self._is_one_node_right(surroundings.expects_all_gradients()))
        )
        has_selects = any(map(nodes.is_select, flow.sources))
        obstacle = _obstacle(outputs.module, flow)
        if self.must_isolate and obstacle:
            raise Refusal(obstacle)
        self.may_isolate = self.must_isolate or (has_selects and not obstacle)
        self.gates = Gates(outputs, flow, results if is_joined or self.must_isolate else [])
        self._modes = _effects.Modes.at_entry(trace)
        self.recomputation: Recomputation | None = None
        self.is_aot: bool | None = None
        """Whether the backend uses AOTAutograd. The first call shows."""

    def finish(self, module: GraphModule) -> None:
        if self.may_isolate and not self.state.obstacle:
            self.recomputation = Recomputation(module, self._modes)

    def _is_one_node_right(self, expects_all_gradients: bool) -> bool:
        """Under DDP, one node is also what lets communication overlap with `backward`."""
        edges = self.edges(())
        pairs = itertools.combinations(edges.results.values(), 2)
        allows_two_passes = any(not first.saving & second.saving for first, second in pairs)
        return not allows_two_passes and (len(edges.groups) <= 1 or expects_all_gradients)

    def _edges(self, flags: Flags) -> Edges:
        reached = list(self._reach.given(flags))
        groups: dict[tuple[int, ...], list[int]] = {}
        for index, bit in zip(self.inputs, self._input_bits, strict=True):
            if users := tuple(result for result, found in enumerate(reached) if found & bit):
                groups.setdefault(users, []).append(index)
        results = {}
        for result, found in enumerate(reached):
            if own := [group for group, users in enumerate(groups) if result in users]:
                earlier = [one for one in results if found & self._crossing.get(one, 0)]
                results[result] = Result(own, earlier, found & self._saving)
        return Edges(list(groups.values()), results)


def check_subgraphs(module: GraphModule) -> None:
    """No predicate leaves a higher-order operator, so nothing can be put right outside it."""
    for graph in {node.graph for node in nodes.of_subgraphs(module, module.graph)}:
        if any(map(nodes.is_select, graph.nodes)):
            flow, results = Flow(graph), graph.output_node().all_input_nodes
            inputs = flow.set_of(graph.find_nodes(op="placeholder"))
            if Reach(flow, results, inputs, lambda _: 0).depends_on_arms:
                raise Refusal("inside a higher-order operator, only one arm gives a gradient")


def _crosses_break(node: Node, flow: Flow, segments: _segments.Segments) -> bool:
    """Whether a later graph would have taken this result, so that it got that graph's gradient."""
    users = (user for user in node.users if node in flow.sources.get(user, ()))
    is_plain = node in flow.sources and flow.memory[node] not in flow.writers
    return is_plain and any(segments.graph_of(user) != segments.graph_of(node) for user in users)


def _obstacle(module: GraphModule, flow: Flow) -> str | None:
    """Gradients are taken with respect to the graph's inputs, so they must all end there."""
    is_held = any(node.op == "get_attr" for node in flow.sources)
    if is_held or any(parameter.requires_grad for parameter in module.parameters()):
        return "a parameter is a constant of the graph, where its gradient cannot be None"
    if any(torch.is_tensor(v := nodes.example(node)) and v.is_nested for node in flow.sources):
        return "a nested tensor has gradients"
    return None
