"""Writes to a graph's inputs that are made after the graph, which works on a copy.

An arm's write is made only if the arm was taken, since writing the old values back would move the
version counter, and crash on read-only memory. Others wait because autograd minds them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from transpile.runtime._devices.host_reads import Flags
from transpile.runtime._graph import aliasing, data_assignments, node_tags
from transpile.runtime._graph.extra_outputs import Outputs
from transpile.runtime._operators import audit
from transpile.runtime._private import autograd, nodes
from transpile.runtime._private.operators import FENCE, STORED
from transpile.runtime._refusal import Refusal

_MOST_IDLE_ELEMENTS = 1 << 20
"""Copying more of an input than this, beyond what is written, costs more than the break."""


class Write(NamedTuple):
    target: int
    """The index of the input."""
    position: int
    flags: list[int] | None
    """It is made if any of these is true. None if it is always made."""
    is_tracked: bool
    is_assignment: bool
    """Whether the input gets new memory, as its `.data`."""

    def make(self, inputs: Sequence[Any], results: Sequence[Any], flags: Flags) -> None:
        if self.is_assignment:  # The result's own memory may be that of a CUDA graph.
            inputs[self.target].data = results[self.position].detach().clone()
        elif self.flags is None or any(flags[flag] for flag in self.flags):
            with torch.set_grad_enabled(self.is_tracked):
                inputs[self.target].copy_(results[self.position])


def defer(outputs: Outputs, written: list[Node], has_gradients: bool) -> list[Write]:
    """Gives the graph a copy of each input that only arms write, or whose write autograd minds."""
    deferred, all_writers = [], aliasing.writers_by_owner(outputs.graph) if written else {}
    for node in written:
        writers = all_writers.get(node, [])
        conditions = list(map(node_tags.condition_of_write, writers))
        is_conditional = bool(writers) and all(conditions)
        is_tracked = has_gradients and not nodes.example(node).is_leaf
        is_assignment = data_assignments.is_assigned(node)
        if is_conditional or is_tracked or is_assignment:
            _check_can_be_copied(outputs, node, writers, has_gradients)
            flags = [outputs.flag_of(one) for one in conditions if one] if is_conditional else None
            position = outputs.position_of(_copy_of(outputs, node, has_gradients))
            target = outputs.inputs.index(node)
            deferred.append(Write(target, position, flags, is_tracked, is_assignment))
    return deferred


def _check_can_be_copied(
    outputs: Outputs, source: Node, writers: list[Node], has_gradients: bool
) -> None:
    if has_gradients and autograd.may_be_recomputed():
        raise Refusal("`checkpoint` may end a repeated call before an input is written")
    tensor, others = nodes.example(source), [node for node in outputs.inputs if node is not source]
    if audit.storages_of([source]) & audit.storages_of(others):
        raise Refusal("an input that is written in place shares its memory with another")
    calls = [call for writer in writers for call in audit.calls_of(writer) or ()]
    if not nodes.is_dense(tensor) or any(torch.Tag.inplace_view in call.tags for call in calls):
        raise Refusal("an input that is written in place is not dense, or changes its shape")
    sizes = [nodes.likely_size(part.numel()) for call in calls for part in call.written]
    if nodes.likely_size(tensor.numel()) - sum(sizes) > _MOST_IDLE_ELEMENTS:
        raise Refusal("a small part of a large input is written in place")


def _copy_of(outputs: Outputs, source: Node, has_gradients: bool) -> Node:
    for user in [user for user in source.users if user.target is FENCE]:
        outputs.graph.erase_node(user)
    # A compiler may drop a plain copy, and save the input itself for `backward`.
    with outputs.graph.inserting_after(outputs.inputs[-1]):
        copy = nodes.add(
            outputs.graph, STORED if has_gradients else torch.clone, source, like=source
        )
    source.replace_all_uses_with(copy, lambda user: user is not copy)
    return node_tags.mark_as_copy(copy)
