"""Checks that a graph with unbacked SymInts, from torch's capture flags, is exact.

torch then assumes things about those sizes, such as that they do not broadcast, and asserts them as
the graph runs. Where the original would have gone on, the frame runs again as Python.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from transpile.live._dynamo import capture_flags
from transpile.runtime._effects import eager_fallback
from transpile.runtime._graph import original_graphs, saved_state
from transpile.runtime._operators import mutations
from transpile.runtime._private import nodes, releases
from transpile.runtime._private.trace import Trace

_COPY_IF_NEEDED = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}
_CHECKED_LINALG = re.compile(r"(cholesky|inv|inverse|_factor|matrix_power|solve)$")


class Inexact(Exception):
    """The graph could differ from the original. The message says how."""


def note_break(trace: Trace) -> None:
    """The flags remove a break here, as a site does."""
    original_graphs.note_site(trace)
    eager_fallback.note_site(trace)


def make_exact(trace: Trace, module: GraphModule) -> None:
    every_node = nodes.of_all_graphs(module)
    if capture_flags.compares_identity(trace):
        raise Inexact("a number from a tensor is compared with `is`")
    if not any(map(capture_flags.is_capture, every_node)):
        return
    for node in every_node:
        if isinstance(value := nodes.example(node), torch.SymFloat) and _is_from_data(value):
            raise Inexact("torch's algebra on a float from a tensor ignores NaN and zero divisors")
        if not releases.KEEPS_LINALG_ERRORS and _CHECKED_LINALG.search(nodes.name_of(node)):
            raise Inexact("this torch would drop the error of a failed factorization")
        if _squeezes_unknown_size(node):
            raise Inexact("`squeeze` would miss a size that is 1 for some inputs")
    if _writes_possible_alias(every_node):
        raise Inexact("a copy that is written would be a view for some sizes")
    obstacle = _obstacle_to_repeating(trace, module)
    if not obstacle:
        eager_fallback.require(trace)
    elif capture_flags.assumes_sizes(trace):
        raise Inexact(
            f"torch assumes things about sizes, and a failed call cannot be repeated: {obstacle}"
        )


def _obstacle_to_repeating(trace: Trace, module: GraphModule) -> str | None:
    written = mutations.inputs_written(module.graph)
    if any(nodes.example(node).requires_grad for node in written):
        return "it writes to an input that needs gradients"
    return saved_state.State.of(trace, module, written).obstacle


def _is_from_data(value: Any) -> bool:
    return bool(has_free_unbacked_symbols(value))


def _squeezes_unknown_size(node: Node) -> bool:
    if not nodes.name_of(node).startswith("squeeze") or not node.all_input_nodes:
        return False
    shape = getattr(nodes.example(node.all_input_nodes[0]), "shape", ())
    named: Any = torch.fx.node.map_arg([*node.args[1:], *node.kwargs.values()], lambda _: None)
    axes = [axis for one in named for axis in (one if isinstance(one, tuple | list) else [one])]
    is_known = shape and axes and all(isinstance(axis, int) for axis in axes)
    return any(map(_is_from_data, [shape[axis] for axis in axes] if is_known else shape))


def _writes_possible_alias(every_node: list[Node]) -> bool:
    """A tensor with a size of 0 or 1 may be contiguous where others of its strides are not."""
    storages = set()
    for node in every_node:
        if nodes.name_of(node) in _COPY_IF_NEEDED and node.all_input_nodes:
            source, result = nodes.example(node.all_input_nodes[0]), nodes.example(node)
            if torch.is_tensor(source) and torch.is_tensor(result) and _is_from_data(source):
                pair = {nodes.storage(source), nodes.storage(result)}
                storages |= pair if len(pair) == 2 else set()
    calls = list(filter(nodes.is_call, every_node))
    return bool(storages and storages & mutations.written_by_any(calls))
