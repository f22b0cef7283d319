"""Autograd edges of a compiled graph: chooses masking or isolation, and finds each call's edges.

A compiler makes one autograd node of a graph, with an edge from every result to every input. That
is right only while the graph's gradients all come together, and all go everywhere.
"""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._autograd.gradient_flow import Flow, Reach, union
from transpile.runtime._autograd.recomputation import Checkpoint, EagerGraph
from transpile.runtime._autograd.unused_outputs import Gates
from transpile.runtime._devices.host_reads import Flags
from transpile.runtime._effects import markers
from transpile.runtime._graph import node_tags, original_graphs, random_ops
from transpile.runtime._graph.extra_outputs import Outputs
from transpile.runtime._graph.saved_state import State
from transpile.runtime._private import autograd, backends, nodes
from transpile.runtime._private.trace import Trace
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


class EdgePlan:
    """Results are counted among those that may have gradients. `positions` says which they are."""

    def __init__(self, trace: Trace, outputs: Outputs, flow: Flow, state: State) -> None:
        """It adds the last of the `outputs`, and finishes them."""
        segments = original_graphs.of(trace)
        last = {node: max(flow.ends_of(node)) for node in outputs.nodes if flow.ends_of(node)}
        results = sorted(last, key=last.__getitem__)
        self.positions = [outputs.nodes.index(node) for node in results]
        self.inputs = [at for at, node in enumerate(outputs.inputs) if node in flow.sources]
        self._input_bits = [flow.bits[outputs.inputs[at]] for at in self.inputs]

        self.state = state
        self._has_compiled_draws = not all(map(segments.is_eager, random_ops.of(outputs.module)))
        is_fallback_random = backends.inductor_option(trace, "fallback_random")
        draws_otherwise = self._has_compiled_draws and is_fallback_random is False
        self._crossing = {
            result: flow.bits[last[node]]
            for result, node in enumerate(results)
            if _crosses_break(last[node], flow, segments)
        }
        watched = sum({*self._crossing.values(), *self._input_bits})
        self._reach = Reach(flow, results, watched, outputs.flag_of)
        self.edges = functools.lru_cache(maxsize=256)(self._edges)

        may_fail = original_graphs.may_be_skipped(trace, outputs.graph)
        has_eager_result = may_fail or any(map(segments.is_eager, results))
        self._needs_recomputation = bool(has_eager_result or self._crossing) and not draws_otherwise
        """Whether `torch.compile` would have allowed what only a second run can give."""
        is_joined = len({segments.graph_of(n) for n in flow.sources if nodes.is_call(n)}) > 1
        is_joined |= self._reach.depends_on_arms or segments.are_unknown or may_fail
        pairs = itertools.combinations_with_replacement(self._reach.certain, 2)
        self.allows_two_passes = is_joined and any(not a & b & self._reach.saving for a, b in pairs)
        self.optional_inputs = self._optional_inputs() if is_joined else []
        """Those that get no gradient for some arms or some results."""
        # AOTAutograd gives an edge to an input that is written, though no result reaches it.
        reached, inputs = union(self._reach.given(None)), zip(
            self.inputs, self._input_bits, strict=True
        )
        self.optional_inputs += [
            at for at, bit in inputs if at in state.written and not bit & reached
        ]
        self.gates = Gates(outputs, flow, results if is_joined else [])

        obstacle = _obstacle(outputs.module, flow)
        is_required = self._must_isolate or self.optional_inputs
        if obstacle and is_required:
            raise Refusal(obstacle)
        self._may_isolate = not obstacle and bool(
            is_required or any(map(node_tags.is_select, flow.sources))
        )
        self.is_needed = self._may_isolate or self.gates.position is not None
        outputs.finish()

        self.modes = markers.Modes.at_entry(trace)
        self.eager_graph: EagerGraph | None = None
        if self._may_isolate and not self.state.obstacle:
            final_at = dict(zip(self.positions, map(last.__getitem__, results), strict=True))
            self.eager_graph = EagerGraph(outputs.module, final_at)
        self.knows_backend = False
        self._own_edges: list[int | None] | None = None
        """If the backend makes one autograd node: the input that each of its edges leads to."""
        self.unused_edges = functools.lru_cache(maxsize=256)(self._unused_edges)
        self.retained = weakref.WeakSet[Any]()
        """The calls that keep their saved tensors for a second pass which may never come."""

    @property
    def _must_isolate(self) -> bool:
        return self._needs_recomputation or self.allows_two_passes

    def note_backend(
        self, results: dict[int, torch.Tensor], inputs: list[Any], checkpoint: Checkpoint | None
    ) -> None:
        """From the first isolated call. `results` go by position."""
        self._own_edges = autograd.edges_of(list(results.values()), inputs)
        if any(map(autograd.is_from_aot_autograd, results.values())):
            graph = self.eager_graph if self._needs_recomputation else None
            if graph and checkpoint and self._has_compiled_draws:
                graph = graph if checkpoint.draws_alike(graph, results) else None
            self.eager_graph, self._needs_recomputation = graph, graph is not None
        self.knows_backend = True

    def isolates(self, inputs: Sequence[Any], wants_all: bool) -> bool:
        """Whether this call needs more than one autograd node can give."""
        if self._must_isolate or (self._may_isolate and torch.is_anomaly_enabled()):
            return True
        if wants_all or not self.optional_inputs:
            return False
        optional = map(inputs.__getitem__, self.optional_inputs)
        return self._own_edges is None or any(map(autograd.is_watched, optional))

    def _optional_inputs(self) -> list[int]:
        possible = union(self._reach.given(None))
        optional = possible & ~functools.reduce(operator.and_, self._reach.certain, -1)
        return [at for at, bit in zip(self.inputs, self._input_bits, strict=True) if bit & optional]

    def _unused_edges(self, flags: Flags, differentiated: int) -> list[int]:
        """`differentiated` has a bit for each result that has a gradient."""
        groups, results = self.edges(flags)
        reached = (one.groups for result, one in results.items() if differentiated >> result & 1)
        used = {index for own in reached for group in own for index in groups[group]}
        return [edge for edge, index in enumerate(self._own_edges or ()) if index not in used]

    def _edges(self, flags: Flags | None) -> Edges:
        reached = list(self._reach.given(flags))
        groups: dict[tuple[int, ...], list[int]] = {}
        for index, bit in zip(self.inputs, self._input_bits, strict=True):
            if users := tuple(result for result, found in enumerate(reached) if found & bit):
                groups.setdefault(users, []).append(index)
        results: dict[int, Result] = {}
        for result, found in enumerate(reached):
            if own := [group for group, users in enumerate(groups) if result in users]:
                earlier = [one for one in results if found & self._crossing.get(one, 0)]
                results[result] = Result(own, earlier, found & self._reach.saving)
        return Edges(list(groups.values()), results)


def check_subgraphs(module: GraphModule) -> None:
    """No predicate leaves a higher-order operator, so nothing can be put right outside it."""
    for graph in {node.graph for node in nodes.of_subgraphs(module, module.graph)}:
        if any(map(node_tags.is_select, graph.nodes)):
            flow, results = Flow(graph), graph.output_node().all_input_nodes
            inputs = flow.set_of(graph.find_nodes(op="placeholder"))
            if Reach(flow, results, inputs, lambda _: 0).depends_on_arms:
                raise Refusal("inside a higher-order operator, only one arm gives a gradient")


def _crosses_break(last: Node, flow: Flow, segments: original_graphs.OriginalGraphs) -> bool:
    """Whether the result that `last` makes would have got a gradient from a later graph."""
    users = (user for user, sources in flow.sources.items() if last in sources)
    return any(segments.graph_of(user) != segments.graph_of(last) for user in users)


def _obstacle(module: GraphModule, flow: Flow) -> str | None:
    """Gradients are taken with respect to the graph's inputs, so they must all end there."""
    is_held = any(node.op == "get_attr" for node in flow.sources)
    if is_held or any(parameter.requires_grad for parameter in module.parameters()):
        return "a parameter is a constant of the graph, where its gradient cannot be None"
    assigned = (node.args[0] for node in module.graph.nodes if nodes.assigns_data(node))
    if any(node in flow.sources for node in assigned):
        return "it assigns to the `.data` of a tensor with gradients"
    if any(torch.is_tensor(v := nodes.example(node)) and v.is_nested for node in flow.sources):
        return "a nested tensor has gradients"
    return None
