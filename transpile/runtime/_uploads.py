"""Takes 0-d tensors from the CPU to an accelerator without a wait.

A plain copy waits. With `non_blocking`, Inductor may reuse the source's memory before it is read.
"""

from __future__ import annotations

import functools

import torch
from torch.fx import Graph, GraphModule, Node

from transpile.runtime import _draws, _transfers
from transpile.runtime._private import backends, breaks, nodes, surroundings
from transpile.runtime._private.operators import EFFECT, STORED, UPLOAD
from transpile.runtime._private.trace import Trace


def watch(trace: Trace) -> None:
    """For a graph that has lost a break."""
    if trace.is_first("uploads") and not surroundings.is_exporting(trace):
        breaks.last_of_all(trace, functools.partial(_finish, trace))


def _finish(trace: Trace, module: GraphModule) -> None:
    # A backward CUDA graph needs its saved tensors at fixed addresses, as in a forward one.
    is_saved = backends.uses_cuda_graphs(trace) and any(
        map(nodes.needs_gradient, module.graph.nodes)
    )
    for part in module.modules():
        if isinstance(part, GraphModule) and _replace_moves(part.graph, is_saved):
            part.recompile()


def _replace_moves(graph: Graph, is_saved: bool) -> bool:
    uploads: dict[tuple[Node, torch.device], Node] = {}
    for move in list(filter(_needs_upload, graph.nodes)):
        key = move.all_input_nodes[0], nodes.example(move).device
        if key not in uploads:
            with graph.inserting_before(move):
                upload = nodes.add(graph, UPLOAD, *key)
                uploads[key] = nodes.add(graph, STORED, upload) if is_saved else upload
        move.replace_all_uses_with(uploads[key])
        graph.erase_node(move)
    return bool(uploads)


def _needs_upload(node: Node) -> bool:
    return (
        _transfers.is_move(node)
        and nodes.example(node.all_input_nodes[0]).is_cpu
        and not (nodes.needs_gradient(node) or nodes.is_in_function_transform(node))
        and all(user.op != "output" for user in node.users)
        # Inductor makes a constant on the device itself.
        and any(map(_varies, nodes.ancestors([node.all_input_nodes[0]])))
    )


def _varies(node: Node) -> bool:
    return node.op == "placeholder" or node.target is EFFECT or _draws.may_draw(node)
