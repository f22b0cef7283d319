"""Applies a table to an exported program."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from transpile.graph._private import tracing
from transpile.graph.decompositions.table import DecompositionTable

_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_BAD_VIEW = ("Cannot view a tensor", "view size is not compatible")


def apply_table(program: ExportedProgram, table: DecompositionTable) -> ExportedProgram:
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
    for module in functional.graph_module.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                if node.target in _VIEWS:
                    node.target = torch.ops.aten.reshape.default
            module.recompile()
    return tracing.functional(functional, table.materialize())
