"""Keeps a repair from waiting for an accelerator more often than the original did."""

from __future__ import annotations

import functools

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._private import breaks, nodes, surroundings
from transpile.runtime._private.operators import UPLOAD
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal


def is_on_accelerator(node: Node) -> bool:
    return any(not tensor.is_cpu for tensor in nodes.tensors_in(nodes.example(node)))


def origin_of(scalar: Node) -> Node:
    """The tensor that `scalar` is, on the device where it was made."""
    while _is_move(scalar):
        scalar = scalar.all_input_nodes[0]
    return scalar


def _is_move(node: Node) -> bool:
    if not nodes.is_call(node) or nodes.name_of(node) != "to":
        return False
    source, result = nodes.example(node.all_input_nodes[0]), nodes.example(node)
    return (
        torch.is_tensor(source)
        and (source.dim(), source.dtype) == (0, result.dtype)
        and source.device != result.device
        and not (nodes.version(source) or nodes.version(result))
    )


def note_read(trace: Trace, *tensors: Node) -> None:
    """The original brings `tensors` to the host here, unless this is an arm that it skips."""
    if any(map(is_on_accelerator, tensors)) and not surroundings.is_inside_arm(trace):
        trace.shared("reads", list[Node]).append(tensors[0])


def check_waits(trace: Trace, count: int) -> None:
    reads = len(trace.shared("reads", list[Node]))
    if count > reads and not surroundings.break_is_fatal(trace):
        raise Refusal(f"each call would wait for the device more often: {count} against {reads}")


def watch(trace: Trace) -> None:
    """For a graph that has lost a break."""
    if trace.is_first("transfers") and not surroundings.is_exporting(trace):
        breaks.last_of_all(trace, _upload_scalars)


def _upload_scalars(module: GraphModule) -> None:
    """A copy from the CPU waits for the device.

    With `non_blocking`, Inductor may reuse the source's memory before it has been read.
    """
    for part in module.modules():
        if isinstance(part, GraphModule) and (moves := list(filter(_uploads, part.graph.nodes))):
            upload = functools.cache(_upload)
            for move in moves:
                move.replace_all_uses_with(
                    upload(move.all_input_nodes[0], nodes.example(move).device)
                )
                part.graph.erase_node(move)
            part.recompile()


def _uploads(node: Node) -> bool:
    return (
        _is_move(node)
        and nodes.example(node.all_input_nodes[0]).is_cpu
        and not (nodes.needs_gradient(node) or nodes.is_in_function_transform(node))
        and all(user.op != "output" for user in node.users)
    )


def _upload(source: Node, device: torch.device) -> Node:
    first = min(user for user in source.users if _uploads(user))
    with source.graph.inserting_before(first):
        return nodes.add(source.graph, UPLOAD, source, device)
