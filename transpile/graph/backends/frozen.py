"""Weight freezing: what depends only on weights is cached until a weight changes.

Dynamo gives one graph to all models of a class, so their weights cannot be built into it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from transpile.graph._private.compilers import Boxed
from transpile.graph._private.versions import versions
from transpile.graph.editing.editor import Editor
from transpile.graph.passes.constants import can_fold

_MOST_ELEMENTS_COMPARED = 2**12


def runner(
    editor: Editor, weights: Mapping[str, torch.Tensor], runnable: Callable[[GraphModule], Boxed]
) -> Boxed:
    """`weights` are the parameters and buffers, by the names of their placeholders."""
    buffers = {name for name, one in weights.items() if not isinstance(one, torch.nn.Parameter)}
    weights = {name: one for name, one in weights.items() if name not in buffers or _is_small(one)}
    graph, inputs = editor.graph, editor.graph.find_nodes(op="placeholder")
    constant = {n for n in inputs if n.name in weights and not editor.memory.is_written(n)}
    constant.update(node for node in graph.nodes if editor.constant(node) is not None)
    early: dict[Node, None] = {}
    for node in editor.calls():
        if can_fold(editor, node, constant.__contains__) and not editor.memory.escapes(node):
            constant.add(node)
            early[node] = None
    if not early:
        return runnable(editor.module)
    handed = [node for node in early if any(user not in early for user in node.users)]
    read = [node for node in inputs if any(user in early for user in node.users)]
    rest = [node for node in graph.nodes if node.op != "placeholder" and node not in early]
    attributes = [node for node in rest if node.op == "get_attr" and node in constant]
    prologue = runnable(_part(editor.module, read, [*attributes, *early], handed))
    main = runnable(_part(editor.module, [*inputs, *handed], rest[:-1], rest[-1].args[0]))
    compared = [at for at, node in enumerate(read) if node.name in buffers]
    return _caching(prologue, main, [inputs.index(node) for node in read], compared)


def _is_small(buffer: torch.Tensor) -> bool:
    """Buffers are compared by value: batch norm and inference mode write without a trace."""
    return buffer.is_cpu and buffer.numel() <= _MOST_ELEMENTS_COMPARED


def _part(module: GraphModule, inputs: list[Node], nodes: list[Node], results: Any) -> GraphModule:
    graph, copies = Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(torch.fx.node.map_arg(results, copies.__getitem__))
    return GraphModule(module, graph)


def _caching(prologue: Boxed, main: Boxed, places: list[int], compared: list[int]) -> Boxed:
    # The weights are kept, so that no others can come to lie at their addresses.
    latest: tuple[object, list[torch.Tensor], list[Any]] = None, [], []
    address = operator.methodcaller("data_ptr")

    def run(inputs: list[Any]) -> Any:
        nonlocal latest
        weights = [inputs[place] for place in places]
        key = list(map(address, weights)), versions(weights)
        known = latest  # Another thread may replace it.
        if key != known[0] or not all(torch.equal(weights[at], known[1][at]) for at in compared):
            kept = [weight.detach() for weight in weights]
            for at in compared:
                kept[at] = kept[at].clone()
            known = latest = key, kept, prologue(list(kept))
        inputs += known[2]
        return main(inputs)

    return run
