"""Rewrites the subgraphs that export makes of `no_grad` and `autocast` blocks.

An exception in one leaves gradients switched off, and torch cannot load one that has no results. So
a block is cut in two at each assertion, which keeps its place in the order. An empty block is
dropped. Nor can torch save a block that takes a float, so it is given a tensor.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from transpile.runtime._private import exports, recorded_nodes, recording

_ASSERTIONS = recording.ASSERTION, torch.ops.aten._assert_scalar.default
_DOUBLE: dict[str, Any] = {"dtype": torch.float64, "device": torch.device("cpu")}


def mend(program: ExportedProgram) -> None:
    _free(program.graph_module)
    _box_floats(program.graph_module)


def _blocks_in(module: GraphModule) -> Iterator[tuple[Node, Node, GraphModule]]:
    """Each with the node that calls it and the node that fetches it."""
    for call in [node for node in module.graph.nodes if node.target in recorded_nodes.BLOCKS]:
        fetch = next(node for node in call.all_input_nodes if node.op == "get_attr")
        yield call, fetch, getattr(module, str(fetch.target))


def _box_floats(module: GraphModule) -> None:
    for call, fetch, block in _blocks_in(module):
        inputs = block.graph.find_nodes(op="placeholder")
        for at, inner in enumerate(inputs, start=call.args.index(fetch) + 1):
            if isinstance(number := recorded_nodes.held_by(inner), torch.SymFloat):
                with module.graph.inserting_before(call):
                    box = module.graph.call_function(
                        torch.ops.aten.scalar_tensor.default, (call.args[at],), _DOUBLE
                    )
                with recorded_nodes.fake_mode_of(module):
                    box.meta = call.meta | {"val": torch.empty((), **_DOUBLE)}
                call.update_arg(at, box)
                with block.graph.inserting_after(inputs[-1]):
                    item = block.graph.call_function(torch.ops.aten.item.default)
                inner.replace_all_uses_with(item)
                item.args, item.meta = (inner,), call.meta | {"val": number}
                inner.meta["val"] = box.meta["val"]
        _box_floats(block)
    module.recompile()


def _free(module: GraphModule) -> None:
    for inner in list(module.children()):
        if isinstance(inner, GraphModule):
            _free(inner)
    for call, fetch, block in _blocks_in(module):
        calls = [node.target for node in block.graph.nodes if node.op == "call_function"]
        if not calls or any(target in _ASSERTIONS for target in calls):
            _cut(module, call, fetch, block)
            module.graph.erase_node(call)
            module.graph.erase_node(fetch)
            delattr(module, str(fetch.target))
            module.recompile()


def _cut(module: GraphModule, call: Node, fetch: Node, block: GraphModule) -> None:
    graph, at = module.graph, call.args.index(fetch)
    inputs = block.graph.find_nodes(op="placeholder")
    outside: dict[Node, Any] = dict(zip(inputs, call.args[at + 1 :], strict=True))
    body = [node for node in block.graph.nodes if node.op not in ("placeholder", "output")]
    runs = itertools.groupby(body, _goes_outside)
    given: Any = block.graph.output_node().args[0]
    items = {given[item.args[1]]: item for item in call.users}  # the signature knows their names
    with graph.inserting_before(call):
        for number, (is_outside, run) in enumerate(runs):
            if is_outside:
                for node in run:
                    outside[node] = graph.node_copy(node, outside.__getitem__)
                    if item := items.pop(node, None):
                        outside[node].name = item.name
                        item.replace_all_uses_with(outside[node])
                        graph.erase_node(item)
                continue
            piece, operands, results = _piece(block, list(run))
            module.add_submodule(name := f"{fetch.target}_{number}", piece)
            new_fetch = graph.get_attr(name)
            new_call = graph.node_copy(call)
            new_call.args = (*call.args[:at], new_fetch, *(outside[node] for node in operands))
            new_fetch.meta = dict(fetch.meta)
            new_call.meta["val"] = tuple(map(recorded_nodes.held_by, results))
            for index, node in enumerate(results):
                item = items.pop(node, None) or graph.create_node("call_function", operator.getitem)
                call.prepend(item)
                item.args, item.meta = (new_call, index), item.meta or dict(node.meta)
                outside[node] = item
    for item in list(call.users):  # an input of the block, or a result that it gives twice
        item.target, item.args = torch.ops.aten.alias.default, (outside[given[item.args[1]]],)


def _goes_outside(node: Node) -> bool:
    """Numbers go with the assertions on them, since no block affects one."""
    return node.target in _ASSERTIONS or isinstance(recorded_nodes.held_by(node), exports.SYMBOLS)


def _piece(block: GraphModule, run: list[Node]) -> tuple[GraphModule, list[Node], list[Node]]:
    """A module of `run`, with the nodes that it takes and those that it gives."""
    graph, own = Graph(), set(run)
    used = dict.fromkeys(source for node in run for source in node.all_input_nodes)
    operands = [source for source in used if source not in own]
    copies = {operand: graph.placeholder(operand.name) for operand in operands}
    for operand, copy in copies.items():
        copy.meta["val"] = recorded_nodes.held_by(operand)
    for node in run:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = [node for node in run if not own.issuperset(node.users)]
    if not results:
        results = [node for node in run if torch.is_tensor(recorded_nodes.held_by(node))][-1:]
    graph.output(tuple(copies[node] for node in results))
    return GraphModule(block, graph), operands, results
