"""Preserves an exported program's gradients, which functionalization alone would change."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from transpile.graph._private import fakes, tracing
from transpile.graph.editing import purity
from transpile.graph.editing.aliasing import viewed_by
from transpile.graph.lowering.locations import Locations
from transpile.runtime._private.nodes import graph_modules

aten = torch.ops.aten


def detach_blocks(module: GraphModule) -> None:
    """A `no_grad` block is inlined, so what goes into it must be cut off."""
    for part in graph_modules(module):
        for node in filter(tracing.is_block_without_gradients, list(part.graph.nodes)):
            for source in node.all_input_nodes:
                if isinstance(fakes.value_of(source), torch.Tensor):
                    node.replace_input_with(source, _applied(aten.detach.default, source, node))
        part.recompile()


def copy_statistics(module: GraphModule) -> None:
    """Batch norm saves its running statistics, which the functional program then overwrites."""
    target = aten._native_batch_norm_legit_functional.default
    for node in module.graph.find_nodes(op="call_function", target=target):
        for place in (3, 4):
            statistic: Any = node.args[place]
            node.update_arg(place, _applied(aten.clone.default, statistic, node))


def _applied(target: Any, source: Node, before: Node) -> Node:
    with source.graph.inserting_before(before):
        node = source.graph.call_function(target, (source,))
    kept = {"nn_module_stack", "stack_trace", "torch_fn"} & before.meta.keys()
    node.meta = {key: before.meta[key] for key in kept}
    value = fakes.value_of(source)
    with value.fake_mode, torch.no_grad():
        fakes.describe(node, target(value))
    return node


def check_writes(module: GraphModule) -> None:
    """For a module whose blocks are detached."""
    walk = _Walk()
    walk.through(module, iter(()))
    if walk.hidden:
        place = Locations(module).of(walk.hidden[0])
        raise ValueError(
            f"{f'{place}: ' if place else ''}a tensor with a gradient is written in place under "
            "`no_grad` or through `detach`, and a functional graph would give other gradients; "
            "for inference, use Pipeline(freeze=True)"
        )


class _View(NamedTuple):
    memory: Node
    is_detached: bool = False


class _Walk:
    """Finds the writes that autograd does not record, in memory that has or gets a gradient."""

    def __init__(self) -> None:
        self.hidden: list[Node] = []
        self._with_gradient: set[Node] = set()

    def through(self, module: GraphModule, operands: Iterator[_View]) -> Sequence[_View]:
        views: dict[Node, _View] = {}
        results: dict[Node, Sequence[_View]] = {}
        for node in module.graph.nodes:
            sources = [views[source] for source in node.all_input_nodes]
            if block := tracing.block_of(node):
                given = (views[one] if isinstance(one, Node) else _View(node) for one in block[1])
                results[node] = self.through(getattr(module, block[0]), given)
            if node.op == "output":
                found = fakes.leaves(node.args)
                return [views[one] if isinstance(one, Node) else _View(node) for one in found]
            if node.op == "placeholder":
                views[node] = next(operands, _View(node))
                if getattr(fakes.value_of(node), "requires_grad", False):
                    self._with_gradient.add(node)
            elif node.target is operator.getitem and node.args[0] in results:
                views[node] = results[node.args[0]][node.args[1]]
            else:
                written = [views[one] for one in purity.written_by(node)]
                views[node] = self._result(node, views, written, any(map(self._carries, sources)))
        return []

    def _result(
        self, node: Node, views: dict[Node, _View], written: list[_View], gets_gradient: bool
    ) -> _View:
        for view in written:
            if view.is_detached and (gets_gradient or view.memory in self._with_gradient):
                self.hidden.append(node)
        base = viewed_by(node)
        view = views[base] if base else _View(node)
        if gets_gradient and (written or not base) and fakes.is_differentiable(node):
            self._with_gradient.add(view.memory)
        return view._replace(is_detached=True) if node.target is aten.detach.default else view

    def _carries(self, view: _View) -> bool:
        return not view.is_detached and view.memory in self._with_gradient
