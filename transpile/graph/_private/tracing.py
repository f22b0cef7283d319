"""Retraces a graph, and rebuilds an `ExportedProgram`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputSpec
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves


def functional(program: ExportedProgram, rules: dict[Any, Callable[..., Any]]) -> ExportedProgram:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's own use
        result: ExportedProgram = program.run_decompositions(rules)
    return result


def rebuilt(
    program: ExportedProgram,
    module: GraphModule,
    inputs: list[InputSpec] | None = None,
    state: dict[str, Any] | None = None,
    constants: dict[str, Any] | None = None,
) -> ExportedProgram:
    """`program` with `module` for its graph. Results are matched by their position."""
    signature = program.graph_signature
    results = zip(signature.output_specs, module.graph.output_node().args[0], strict=True)  # type: ignore[arg-type]
    outputs = [
        (
            dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=result.name))
            if isinstance(result, Node)
            else spec
        )
        for spec, result in results
    ]
    renewed = ExportGraphSignature(signature.input_specs if inputs is None else inputs, outputs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        result = program._update(
            module, copy.deepcopy(renewed), state_dict=state, constants=constants
        )
    result.graph_module.meta.update(module.meta)
    return result


def is_block_without_gradients(node: Node) -> bool:
    return node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]


def block_of(node: Node) -> tuple[str, tuple[Any, ...]] | None:
    """The submodule and the operands of a `no_grad`, `enable_grad` or `autocast` block."""
    wrappers = torch.ops.higher_order
    places: dict[object, int] = {
        wrappers.wrap_with_set_grad_enabled: 1,
        wrappers.wrap_with_autocast: 4,
    }
    if (place := places.get(node.target)) is None:
        return None
    body: Any = node.args[place]
    return body.target, node.args[place + 1 :]


def copy_calling_convention(source: GraphModule, target: GraphModule) -> None:
    target.graph.set_codegen(source.graph._codegen)
    target.recompile()


def take_interface(traced: GraphModule, original: GraphModule) -> None:
    """Makes a module that was traced from flat inputs take and give what `original` does."""
    inputs = (module.graph.find_nodes(op="placeholder") for module in (traced, original))
    for ours, theirs in zip(*inputs, strict=True):
        ours.target = theirs.target
    output = traced.graph.output_node()
    results = iter(tree_leaves(output.args))
    output.args = torch.fx.node.map_aggregate(
        original.graph.output_node().args, lambda _: next(results)
    )
    copy_calling_convention(original, traced)


@contextlib.contextmanager
def taking_real_tensors(mode: FakeTensorMode) -> Iterator[None]:
    with mock.patch.object(mode, "allow_non_fake_inputs", True), mode, enable_python_dispatcher():
        yield
