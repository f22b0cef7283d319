"""Counts host-device syncs, so that a repair never makes more than the original."""

from __future__ import annotations

import torch
from torch.fx import Node

from transpile.runtime._private import nodes, surroundings
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal


def is_on_accelerator(node: Node) -> bool:
    return any(not tensor.is_cpu for tensor in nodes.tensors_in(nodes.example(node)))


def origin_of(scalar: Node) -> Node:
    """The tensor that `scalar` is, on the device where it was made."""
    while is_move(scalar):
        scalar = scalar.all_input_nodes[0]
    return scalar


def is_move(node: Node) -> bool:
    """Whether it only takes a 0-d tensor to another device, and neither is written."""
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


def add_syncs(trace: Trace, count: int) -> None:
    """Refuses if a call of the graph then syncs more often than the original."""
    (counts := trace.shared("syncs", list[int])).append(count)
    ours, reads = sum(counts), len(trace.shared("reads", list[Node]))
    if ours > reads and not surroundings.break_is_fatal(trace):
        raise Refusal(f"each call would make more host-device syncs: {ours} against {reads}")
