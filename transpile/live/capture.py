"""Keeps a graph exact when torch's flags have put sizes that depend on data into it.

torch then assumes things about those sizes, such as that they do not broadcast, and asserts them as
the graph runs. Where the original would have gone on, the call is made again without the flags.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from transpile.runtime import _writes
from transpile.runtime._private import conversion, nodes, releases

Compiled = Callable[..., Any]

_MOST_SAVED_ELEMENTS = 1 << 20
_COPY_IF_NEEDED = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}
_CHECKED_LINALG = re.compile(r"(cholesky|inv|inverse|_factor|matrix_power|solve)$")
_PURE_NAMESPACES = {"aten", "prims", "transpile"}


class Inexact(Exception):
    """The graph could differ from the original. The message says how."""


class AssumptionFailed(Exception):
    """A graph raised, and everything that it had changed is as it was."""


def made_exact(
    module: GraphModule, output: Any, has_messages: bool, build: Callable[[], Compiled]
) -> Compiled:
    every_node = [*module.graph.nodes, *nodes.of_subgraphs(module, module.graph)]
    for node in every_node:
        if isinstance(value := nodes.example(node), torch.SymFloat) and _is_from_data(value):
            raise Inexact("torch's algebra on a float from a tensor ignores NaN and zero divisors")
        if not releases.KEEPS_LINALG_ERRORS and _CHECKED_LINALG.search(nodes.name_of(node)):
            raise Inexact("this torch would drop the error of a failed factorization")
        if _squeezes_unknown_size(node):
            raise Inexact("`squeeze` would miss a size that is 1 for some inputs")
    if _writes_possible_alias(every_node):
        raise Inexact("a copy that is written would be a view for some sizes")
    written = _writes.inputs_written(module.graph)
    size = sum(nodes.likely_size(nodes.example(node).numel()) for node in written)
    if (
        has_messages
        or conversion.draws_in_python(output)
        or any(nodes.example(node).requires_grad for node in written)
        or any(nodes.name_of(node) == "_enter_inference_mode" for node in every_node)
        or size > _MOST_SAVED_ELEMENTS
        or any(map(_is_foreign, every_node))
    ):
        if conversion.assumes_sizes(output):
            raise Inexact("torch assumes things about sizes, and a failed call cannot be repeated")
        return build()
    names, devices = [node.name for node in written], _devices(module)
    inputs = [node.name for node in module.graph.find_nodes(op="placeholder")]
    return _undone_on_failure(build(), [inputs.index(name) for name in names], devices)


def _undone_on_failure(
    compiled: Compiled, written: list[int], devices: set[torch.device]
) -> Compiled:
    generators = [torch.default_generator]
    for device in devices:
        generators.append(torch.get_device_module(device).default_generators[device.index])

    kinds = {"cpu", *(device.type for device in devices)}

    def run(*inputs: Any) -> Any:
        restore_modes = conversion.saved_modes(kinds)
        states = [generator.get_state() for generator in generators]
        saved = [inputs[index].detach().clone() for index in written]
        try:
            return compiled(*inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The original may have gone on, or caught it.
            restore_modes()
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            for index, contents in zip(written, saved, strict=True):
                inputs[index].data.copy_(contents)
            raise AssumptionFailed from error

    return run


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
    return bool(storages and storages & _writes.written_by_any(calls))


def _is_foreign(node: Node) -> bool:
    """A custom operator or a collective may have done something that cannot be taken back."""
    namespace = str(node.target).partition(".")[0]
    return nodes.is_operator(node) and "." in str(node.target) and namespace not in _PURE_NAMESPACES


def _devices(module: GraphModule) -> set[torch.device]:
    tensors = (t for node in module.graph.nodes for t in nodes.tensors_in(nodes.example(node)))
    return {tensor.device for tensor in tensors if tensor.device.type in ("cuda", "xpu")}
