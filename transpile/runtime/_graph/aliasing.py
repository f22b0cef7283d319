"""Restores output aliasing: gives the caller the original tensor where the graph has a copy.

A `where` makes a new tensor where the program passed one on. So each result that may be an input,
another result or a view of either is put together again after the graph, from the real objects.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from transpile.runtime._devices.host_reads import Flags
from transpile.runtime._graph import node_tags
from transpile.runtime._graph.extra_outputs import Outputs
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import nodes, terms
from transpile.runtime._private.operators import FENCE


class Call(NamedTuple):
    inputs: Sequence[Any]
    results: Sequence[Any]
    flags: Flags
    numbers: Sequence[Any]


Recipe = Callable[[Call], Any]
"""Gives a node's value as the program had it, or None if the graph's copy is as good."""


def base_of(node: Node) -> Node | None:
    """The operand whose memory `node` gives, as a view or a write in place does."""
    if node_tags.original_of(node):
        return None
    shared = _sharing(node, node)
    if not torch.is_tensor(nodes.example(node)):
        return shared[0] if len(shared) == 1 else None
    if shared and not torch.is_tensor(nodes.example(shared[0])) and not base_of(shared[0]):
        return next(iter(_sharing(shared[0], node)), shared[0])  # an item of `broadcast_tensors`
    return next(iter(shared), None)


def _sharing(node: Node, result: Node) -> list[Node]:
    """The operands of `node` that share memory with `result`."""
    storages = audit.storages_of([result])
    return [s for s in node.all_input_nodes if storages & audit.storages_of([_uncopied(s)])]


def owner_of(node: Node) -> Node:
    """The node that made the memory that `node` gives."""
    while base := base_of(node):
        node = base
    return node


def writers_by_owner(graph: Graph) -> dict[Node, list[Node]]:
    """An arm writes to a copy, which is another owner."""
    writers: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        for owner in set(map(owner_of, written_operands(node))):
            writers.setdefault(owner, []).append(node)
    return writers


def written_operands(node: Node) -> list[Node]:
    written = node.target is not FENCE and mutations.written_by_any([node])
    return [one for one in node.all_input_nodes if written and written & audit.storages_of([one])]


def numbers(outputs: Outputs) -> dict[int, Recipe]:
    """By position, for the results that Python gets as numbers. They leave with the flags."""
    found = {}
    for position, node in enumerate(outputs.nodes):
        if convert := node_tags.reading_of(node):
            found[position] = _number(outputs, node.all_input_nodes[0], convert)
            outputs.nodes[position] = None
    return found


def _number(outputs: Outputs, node: Node, convert: Callable[[Any], Any]) -> Recipe:
    at = outputs.number_of(node)
    return lambda call: convert(call.numbers[at])


def recipes(outputs: Outputs, moved: set[object]) -> dict[int, Recipe]:
    """By position, for the results that need one. `moved` memory is copied after the graph."""
    _separate_custom_views(outputs)
    return _Planner(outputs).plan(moved)


def _separate_custom_views(outputs: Outputs) -> None:
    """AOTAutograd remakes aliasing results as plain views, without a Function's own backward."""
    results = list(outputs.nodes)
    for position, node in enumerate(results):
        way = nodes.ancestors([node], sources=sources_of) if nodes.needs_gradient(node) else ()
        if any(nodes.is_higher_order(one) and _sharing(one, node) for one in way):
            others = (other for other in results if other and other is not node)
            if audit.storages_of([node]) & audit.storages_of(others):
                with outputs.graph.inserting_before(outputs.graph.output_node()):
                    outputs.nodes[position] = terms.of(node).clone().node


def _uncopied(node: Node) -> Node:
    while original := node_tags.original_of(node):
        node = original
    return node


class _Planner:
    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self._results = {at: node for at, node in enumerate(outputs.nodes[: outputs.count]) if node}
        self._sources = functools.cache(sources_of)
        self._nodes = sorted(nodes.ancestors(self._results.values(), sources=self._sources))

    def plan(self, moved: set[object]) -> dict[int, Recipe]:
        copied: set[Node] = set()
        for node in self._nodes:
            is_copy = node_tags.is_select(node) or node_tags.is_item(node)
            if is_copy or node_tags.original_of(node) or copied.intersection(self._sources(node)):
                copied.add(node)
        # AOTAutograd keeps plain views, but their gradients do not survive being rewired.
        wanted = {
            position: node
            for position, node in self._results.items()
            if node in copied or nodes.needs_gradient(node) or audit.storages_of([node]) & moved
        }
        shared, found, certain = self._shared(), dict[Node, Recipe](), set[Node]()
        for node in sorted(nodes.ancestors(wanted.values(), sources=self._sources)):
            sources = self._sources(node)
            recipe = self._recipe(node, [found.get(source) for source in sources])
            if recipe and certain.issuperset(sources):
                certain.add(node)
            elif node in shared:
                recipe = _first(recipe, self._given_out(node))
                certain.add(node)
            if recipe:
                found[node] = recipe
        plan = {position: found[node] for position, node in wanted.items() if node in found}
        for position, node in wanted.items():
            if node in certain and node not in shared:
                self._outputs.nodes[position] = None
        return plan

    def _shared(self) -> set[Node]:
        """The nodes at which the ways to two results part."""
        holders: dict[Node, list[int]] = {node: [] for node in self._nodes}
        for position, node in self._results.items():
            holders[node].append(1 << position)
        shared = set()
        for node in reversed(self._nodes):
            results = functools.reduce(int.__or__, holders[node])
            # A tuple cannot be given out, so the ways are taken to part at its base.
            is_tensor = torch.is_tensor(nodes.example(node))
            if is_tensor and results not in holders[node]:
                shared.add(node)
            for source in self._sources(node):
                holders[source] += [results] if is_tensor else set(holders[node])
        return shared

    def _recipe(self, node: Node, sources: list[Recipe | None]) -> Recipe | None:
        if node.op == "placeholder":
            return self._given_out(node)
        if not any(sources):
            return None
        if node_tags.is_select(node) and not node_tags.original_of(node):
            flag, (then, otherwise) = self._outputs.flag_of(node.args[0]), sources  # type: ignore[arg-type]
            return lambda call: (arm := then if call.flags[flag] else otherwise) and arm(call)
        (base,) = self._sources(node)
        is_same = nodes.example(node) is nodes.example(_uncopied(base))
        if node_tags.original_of(node) or (is_same and node.target != "contiguous"):
            return sources[0]
        return self._view(node, sources[0])  # type: ignore[arg-type]

    def _view(self, node: Node, of_base: Recipe) -> Recipe:
        (base,) = self._sources(node)
        target: Any = _narrow if node_tags.is_item(node) else node.target
        operands: Any = map_arg(
            (node.args, node.kwargs),
            lambda source: self._operand(node, None if source is base else source),
        )
        is_tracked = any(tensor.grad_fn for tensor in nodes.tensors_in(nodes.example(node)))

        def view(call: Call) -> Any:
            if (tensor := of_base(call)) is None:
                return None
            args, kwargs = map_aggregate(operands, functools.partial(_filled, call, tensor))
            with torch.set_grad_enabled(is_tracked):
                if isinstance(target, str):
                    return getattr(args[0], target)(*args[1:], **kwargs)
                return target(*args, **kwargs)

        return view

    def _operand(self, view: Node, node: Node | None) -> Any:
        """A view takes no more than sizes from its other operands."""
        if node is None:
            return _Operand(None)
        if node_tags.is_item(view) and torch.is_tensor(nodes.example(node)):
            return _Operand(_number(self._outputs, node, int))
        if nodes.is_call(node) and nodes.needs_gradient(node):
            with node.graph.inserting_before(node.graph.output_node()):
                node = terms.of(node).detach().node
        return _Operand(self._given_out(node))

    def _given_out(self, node: Node) -> Recipe:
        if node.op == "placeholder":
            index = self._outputs.inputs.index(node)
            return lambda call: call.inputs[index]
        position = self._outputs.position_of(node)
        return lambda call: call.results[position]


@dataclass(frozen=True)
class _Operand:
    recipe: Recipe | None
    """None for the base of the view."""


def _filled(call: Call, base: Any, argument: Any) -> Any:
    if not isinstance(argument, _Operand):
        return argument
    return argument.recipe(call) if argument.recipe else base


def sources_of(node: Node) -> list[Node]:
    """The nodes whose memory the program may have had in `node`."""
    if original := node_tags.original_of(node):
        return [original]
    if node_tags.is_select(node):
        return [] if nodes.is_in_function_transform(node) else node.args[1:]  # type: ignore[return-value]
    if node_tags.is_item(node):
        return node.all_input_nodes[:1]
    base = base_of(node)
    # The result of an `autograd.Function` may be its operand, with another backward.
    if base not in node.all_input_nodes or (calls := audit.calls_of(node)) is None:
        return []
    is_view = audit.are_views(calls)
    return [base] if is_view or nodes.example(node) is nodes.example(_uncopied(base)) else []


def _first(recipe: Recipe | None, otherwise: Recipe) -> Recipe:
    if recipe is None:
        return otherwise
    return lambda call: otherwise(call) if (value := recipe(call)) is None else value


def _narrow(tensor: torch.Tensor, dim: int, position: int) -> torch.Tensor:
    return tensor.narrow(dim, position, 1)
