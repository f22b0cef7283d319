"""Optimises a copy of a `GraphModule` from `make_fx`."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from transpile.graph._private import fakes, tracing
from transpile.graph._private.schemas import higher_order_name, schema_of
from transpile.graph.decompositions.table import DecompositionTable, Rule
from transpile.graph.editing import purity
from transpile.graph.editing.goal import Goal, Optimise


def optimised(
    module: GraphModule, table: DecompositionTable, goal: Goal, optimise: Optimise
) -> GraphModule:
    _check(module)
    module = copy_of(module)
    if rules := rules_for(table, goal):
        module = _decomposed(module, rules)
    goal = dataclasses.replace(goal, keeps_gradients=not goal.freeze, are_inputs_fixed=False)
    optimise(module, goal, {})
    return copy_of(module)  # without the attributes that have lost their use


def rules_for(table: DecompositionTable, goal: Goal) -> dict[Any, Rule]:
    rules = table.materialize()
    if not goal.freeze:  # torch's rule is an alias, which lets gradients through.
        rules.pop(torch.ops.aten.detach.default, None)
    return rules


def copy_of(module: GraphModule) -> GraphModule:
    """Shares the tensors."""
    result = GraphModule(module, copy.deepcopy(module.graph))
    for ours, theirs in zip(result.graph.nodes, module.graph.nodes, strict=True):
        ours.name = theirs.name  # A copy avoids the names of builtins, such as `input`.
    for name, child in result.named_children():
        if isinstance(child, GraphModule):
            setattr(result, name, copy_of(child))
    result.meta = dict(module.meta)
    tracing.copy_calling_convention(module, result)
    return result


def _check(module: GraphModule) -> None:
    for node in module.graph.nodes:
        is_operator = schema_of(node.target) or higher_order_name(node.target)
        if node.op.startswith("call") and not (is_operator or purity.is_pure(node)):
            problem = f"`{node.name}` calls {getattr(node.target, '__name__', node.target)}"
        elif node.op == "placeholder" and node.users and "val" not in node.meta:
            problem = f"the input `{node.name}` has no example value"
        elif _has_size_of_example(node):
            raise ValueError(
                f"the size of `{node.name}` depends on data, but the graph has fixed it; "
                'trace it with make_fx(..., tracing_mode="fake")'
            )
        else:
            continue
        raise ValueError(
            f"passes need a graph of ATen operators, but {problem}; "
            "trace it with make_fx, or pass the ExportedProgram itself"
        )


def _has_size_of_example(node: Node) -> bool:
    schema, value = schema_of(node.target), fakes.value_of(node)
    if schema is None or torch.Tag.dynamic_output_shape not in schema.tags:
        return False
    if schema.name == "index":
        masks = fakes.tensors_in(list(map(fakes.value_of, node.all_input_nodes[1:])))
        if not any(mask.dtype in (torch.bool, torch.uint8) for mask in masks):
            return False
    is_given = node.kwargs.get("output_size") is not None
    return not is_given and not fakes.depends_on_data(value)


def _decomposed(module: GraphModule, rules: dict[Any, Rule]) -> GraphModule:
    mode = fakes.mode_of(module.graph)
    inputs = list(map(fakes.value_of, module.graph.find_nodes(op="placeholder")))

    def run(*args: object) -> object:
        return fakes.leaves(torch.fx.Interpreter(module).run(*args, enable_io_processing=False))

    with tracing.taking_real_tensors(mode), torch.fx.traceback.preserve_node_meta():
        traced = make_fx(run, rules)(*inputs)
    tracing.take_interface(traced, module)
    return traced
