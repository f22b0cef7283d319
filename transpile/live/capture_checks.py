"""Checks that a graph with unbacked SymInts, from torch's capture flags, is exact.

torch then assumes things about those sizes, such as that they do not broadcast, and asserts them as
the graph runs. Where the original would have gone on, the frame runs again as Python.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from transpile.live._dynamo import capture_flags, unbacked
from transpile.live.sizes import assumptions, hit_loops, row_branches
from transpile.runtime._effects import eager_fallback
from transpile.runtime._graph import original_graphs, saved_state
from transpile.runtime._operators import mutations
from transpile.runtime._private import nodes, releases
from transpile.runtime._private.trace import Trace

_COPY_IF_NEEDED = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}
_SOUND_ON_COUNTS = {"add", "iadd", "mul", "neg", "sub", "sym_float", "sym_max", "sym_min"}
_CHECKED_LINALG = re.compile(r"(cholesky|inv|inverse|_factor|matrix_power|solve)$")


class Inexact(Exception):
    """The graph could differ from the original. The message says how."""


def begin(trace: Trace, give_up: Callable[[str], None]) -> None:
    """`give_up` is told, on some later call, why the graph is not worth keeping."""
    capture_flags.drop_idle_assignments(trace)
    assumptions.begin(trace, give_up)
    hit_loops.begin(trace)
    row_branches.begin(trace)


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
        if _is_unsound_float(node):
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


def _is_unsound_float(node: Node) -> bool:
    """Sums and products of counts are sound, as in `count + 1e-6`."""
    if not (isinstance(value := nodes.example(node), torch.SymFloat) and _is_from_data(value)):
        return False
    if not node.users:
        return False
    if node.target is operator.truediv:
        divisor: Any = torch.fx.map_arg(node.args[1], nodes.example)
        return not unbacked.is_known(divisor > 0)
    return nodes.name_of(node) not in _SOUND_ON_COUNTS


def _squeezes_unknown_size(node: Node) -> bool:
    if not nodes.name_of(node).startswith("squeeze") or not node.all_input_nodes:
        return False
    shape = getattr(nodes.example(node.all_input_nodes[0]), "shape", ())
    named: Any = torch.fx.node.map_arg([*node.args[1:], *node.kwargs.values()], lambda _: None)
    sizes = filter(_is_from_data, assumptions.squeezed_sizes(shape, named))
    return not all(unbacked.is_known(size != 1) for size in sizes)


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
