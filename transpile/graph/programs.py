"""Optimises an exported program, and keeps its signature in step."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    TensorArgument,
)
from torch.fx import GraphModule, Node

from transpile.graph import autograd
from transpile.graph._private import fakes, tracing
from transpile.graph.decompositions.table import DecompositionTable
from transpile.graph.editing import purity
from transpile.graph.editing.goal import Goal, Optimise
from transpile.graph.modules import copy_of, rules_for

_HELD = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR
_STATE = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION


def optimised(
    program: ExportedProgram, table: DecompositionTable, goal: Goal, optimise: Optimise
) -> ExportedProgram:
    if not goal.freeze:
        module = copy_of(program.graph_module)
        autograd.detach_blocks(module)
        autograd.check_writes(module)
        program = tracing.rebuilt(program, module)
    program = tracing.functional(program, rules_for(table, goal))
    module, signature = copy_of(program.graph_module), program.graph_signature
    if not goal.freeze:
        autograd.copy_statistics(module)
    _check_dtypes(module, signature)
    kept, protect = _preserved(program), goal.protect
    tensors = {**program.constants, **program.state_dict}
    held = {s.arg.name: tensors[str(s.target)] for s in signature.input_specs if s.kind in _HELD}
    written = [tensors[str(spec.target)] for spec in signature.output_specs if spec.kind in _STATE]
    goal = dataclasses.replace(
        goal,
        protect=lambda node: node.name in kept or bool(protect and protect(node)),
        keeps_gradients=not goal.freeze,
        are_inputs_fixed=False,
        held={name: t for name, t in held.items() if not fakes.share_memory(t, written)},
    )
    optimise(module, goal, held | _example_inputs(program))
    return _packed(program, module, kept, goal.freeze)


def _check_dtypes(module: GraphModule, signature: ExportGraphSignature) -> None:
    """The passes rely on them, and a program does not check them by itself."""
    graph, passed = module.graph, set(signature.user_inputs)
    stacks = (node.meta.get("nn_module_stack") for node in graph.nodes)
    root = dict(itertools.islice(next(filter(None, stacks), {}).items(), 1))
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node in graph.find_nodes(op="placeholder"):
            value = fakes.value_of(node)
            if node.name in passed and isinstance(value, torch.Tensor) and node.users:
                check = graph.call_function(purity.METADATA_CHECK, (node,), {"dtype": value.dtype})
                check.meta = {"val": None, "nn_module_stack": root}


def _preserved(program: ExportedProgram) -> set[str]:
    """The arguments, results and insides of the submodules whose signatures are preserved."""
    calls = {e.fqn: e.signature for e in program.module_call_graph if e.fqn and e.signature}
    names = {one.name for call in calls.values() for one in (*call.inputs, *call.outputs)}
    for node in program.graph.nodes if calls else ():
        if any(path in calls for path, _ in node.meta.get("nn_module_stack", {}).values()):
            names.add(node.name)
    return names


def _example_inputs(program: ExportedProgram) -> dict[str, Any]:
    specs = program.graph_signature.input_specs
    names = [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]
    values = fakes.leaves(program.example_inputs or ())
    return dict(zip(names, values, strict=True)) if len(names) == len(values) else {}


def _without_gradients(state: dict[str, Any]) -> dict[str, Any]:
    """A frozen graph has lost its `detach` calls. Memory is shared, and tied weights stay tied."""
    weights = (tensor for tensor in state.values() if isinstance(tensor, torch.nn.Parameter))
    frozen = {id(one): torch.nn.Parameter(one.detach(), requires_grad=False) for one in weights}
    return {name: frozen.get(id(tensor), tensor) for name, tensor in state.items()}


def _packed(
    program: ExportedProgram, module: GraphModule, kept: set[str], is_frozen: bool
) -> ExportedProgram:
    """Constants become inputs. Weights that have gone into them are dropped."""
    graph, signature = module.graph, program.graph_signature
    state, constants = dict(program.state_dict), dict(program.constants)
    if is_frozen:
        state = _without_gradients(state)
    written = {spec.target for spec in signature.output_specs}
    specs: dict[Node, InputSpec] = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        may_go = spec.kind == InputKind.CONSTANT_TENSOR or (is_frozen and spec.kind in _HELD)
        if may_go and not node.users and spec.target not in written and node.name not in kept:
            graph.erase_node(node)
            (state if spec.target in state else constants).pop(str(spec.target), None)
        else:
            specs[node] = spec
    passed = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    place = passed[0] if passed else next(n for n in graph.nodes if n.op != "placeholder")
    fetches = [
        (node, getattr(module, str(node.target))) for node in graph.find_nodes(op="get_attr")
    ]
    for node, tensor in fetches:
        if isinstance(tensor, torch.Tensor):
            name = f"folded{node.name}".replace("_folded", "_")
            while name in constants or name in state:
                name += "_"
            with graph.inserting_before(place):
                lifted = graph.placeholder(f"c_{name}")
            lifted.target, lifted.meta = lifted.name, {"val": fakes.value_of(node)}
            node.replace_all_uses_with(lifted)
            graph.erase_node(node)
            specs[lifted] = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(lifted.name), name)
            constants[name] = tensor
    inputs = [specs[node] for node in graph.find_nodes(op="placeholder")]
    return tracing.rebuilt(program, copy_of(module), inputs, state, constants)
