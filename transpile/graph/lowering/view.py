"""`lower`: from an exported program to a `LoweredProgram`."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from transpile.graph._private import tracing
from transpile.graph.decompositions.table import Decompositions, DecompositionTable, as_table
from transpile.graph.editing.aliasing import RESHAPES
from transpile.graph.lowering.errors import LoweringError
from transpile.graph.lowering.extents import InputSizes
from transpile.graph.lowering.locations import Locations
from transpile.graph.lowering.program import LoweredProgram, Port, Slot
from transpile.graph.lowering.reader import Reader
from transpile.runtime._graph.node_tags import repeats_assertion
from transpile.runtime._private.nodes import ancestors, graph_modules, is_call
from transpile.runtime._private.recorded_nodes import erase_unused

_INPUTS: dict[InputKind, Any] = {
    InputKind.USER_INPUT: "argument",
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "buffer",
    InputKind.CONSTANT_TENSOR: "constant",
    InputKind.CUSTOM_OBJ: "constant",
}
_WRITES = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)
_LOOKUPS = torch.ops.aten.index.Tensor, torch.ops.aten.index_select.default
_BAD_VIEW = ("Cannot view a tensor", "view size is not compatible")
# What torch says of the programs that it cannot make functional.
_BEYOND_TORCH = {
    "expected compiled_fn to be GraphModule": (
        "it writes to a buffer or an input that shares memory with another; give each its own"
    ),
    "num_mutated_inp_runtime_indices": (
        "it changes the shape of a buffer or an input in place; use a view instead"
    ),
    "is not in the constants dictionary": (
        "an arm of a branch calls an impure operator; call it outside the branch"
    ),
}


def lower(program: ExportedProgram, decompositions: Decompositions | None = None) -> LoweredProgram:
    """Decomposes `program`, by the "lowering" preset unless given a table, and returns its view.

    `program` is left as it was. An operator that no consumer knows is marked, and is no error.
    """
    return view_of(decomposed(program, decompositions), program)


def decomposed(program: ExportedProgram, decompositions: Decompositions | None) -> ExportedProgram:
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            "expected an ExportedProgram, as transpile.export and torch.export.export return, "
            f"not {type(program).__name__}"
        )
    if program.graph_signature.backward_signature is not None:
        raise LoweringError("the program holds a backward pass; only inference can be lowered")
    table = as_table(decompositions, "lowering")
    try:
        return _without_repeated_assertions(_apply(program, table))
    except Exception as error:
        for text, cause in _BEYOND_TORCH.items():
            if text in str(error):
                raise LoweringError(f"torch cannot lower a program if {cause}") from error
        raise


def _apply(program: ExportedProgram, table: DecompositionTable) -> ExportedProgram:
    """A new, functional program.

    A rule may give its result other strides than the operator does, as torch's own for attention
    do, and a later `view` then fails. Once nothing writes through views, they can be reshapes.
    """
    try:
        return tracing.functional(program, table.materialize())
    except (RuntimeError, ValueError) as error:
        if not any(text in str(error) for text in _BAD_VIEW):
            raise
    functional = tracing.functional(program, {})
    for module in graph_modules(functional.graph_module):
        for node in module.graph.nodes:
            if node.target in RESHAPES:
                node.target = torch.ops.aten.reshape.default
        module.recompile()
    return tracing.functional(functional, table.materialize())


def _without_repeated_assertions(program: ExportedProgram) -> ExportedProgram:
    """A lowered program has its assertions. Each such lookup gives its table of one item."""
    for module in graph_modules(program.graph_module):
        lookups = [n for n in module.graph.nodes if repeats_assertion(n) and n.target in _LOOKUPS]
        for lookup in lookups:
            lookup.replace_all_uses_with(lookup.all_input_nodes[0])
        erase_unused(filter(is_call, ancestors(lookups)))
        module.recompile()
    return program


def view_of(program: ExportedProgram, original: ExportedProgram) -> LoweredProgram:
    """`program` is what `decomposed` made of `original`."""
    signature = program.graph_signature
    nodes = program.graph.find_nodes(op="placeholder")
    given = list(zip(nodes, signature.input_specs, strict=True))
    examples = {n.name: n.meta.get("val") for n, spec in given if spec.kind is InputKind.USER_INPUT}
    reader = Reader(program.graph_module, InputSizes(examples), Locations(original.graph_module))
    held = {**program.state_dict, **program.constants}
    inputs, state = [], {}
    for node, spec in given:
        if isinstance(spec.arg, ConstantArgument):
            reader.fix_input(node, spec.arg.value)
        elif spec.kind is InputKind.TOKEN:
            reader.fix_input(node, None)
        else:
            inputs.append(
                Port(_INPUTS[spec.kind], spec.target or node.name, reader.add_input(node))
            )
            if spec.target is not None and isinstance(tensor := held[spec.target], torch.Tensor):
                state[spec.target] = tensor
    outputs, results = [], 0
    for value, output in zip(reader.read(), signature.output_specs, strict=True):
        if output.kind in _WRITES:
            is_argument = output.kind is OutputKind.USER_INPUT_MUTATION
            named = (port for port in inputs if port.name == output.target)
            written = next(port for port in named if (port.kind == "argument") == is_argument)
            outputs.append(Port(written.kind, written.name, value))
        elif output.kind is not OutputKind.TOKEN:
            if isinstance(value, Slot):
                outputs.append(Port("result", str(results), value))
            results += 1
    return reader.program(inputs, outputs, state)
