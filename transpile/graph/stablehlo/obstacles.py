"""Why a type or an instruction has no StableHLO form, and what to do about it."""

from __future__ import annotations

import torch

from transpile.graph.decompositions.names import expand
from transpile.graph.decompositions.table import DecompositionTable
from transpile.graph.lowering.program import Instruction, SlotType
from transpile.graph.stablehlo.builder import Type
from transpile.graph.stablehlo.syntax import ELEMENTS


def static_type(given: SlotType) -> Type | None:
    sizes = [e.size for e in given.extents if e.kind == "exact" and e.size is not None]
    if given.dtype is None or given.dtype not in ELEMENTS or len(sizes) < len(given.extents):
        return None
    return given.dtype, tuple(sizes)


def about_type(given: SlotType) -> str:
    if given.dtype is None:
        return "it is not a dense tensor"
    if given.dtype not in ELEMENTS:
        return f"{given.dtype} is not supported"
    if any(extent.kind != "exact" for extent in given.extents):
        return f"the shape {given} depends on data; keep a fixed shape, and mask with torch.where"
    return f"the shape {given} is dynamic; export without dynamic_shapes"


def about_operator(instruction: Instruction) -> str:
    if instruction.kind == "extension":
        return "a registered operator is emitted through its decomposition, and none applied"
    try:
        operator = expand(instruction.name)[0]
    except ValueError:
        return "it has no StableHLO form"
    if operator in DecompositionTable("lowering"):
        return "the table has no decomposition of it; start from DecompositionTable('lowering')"
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return "it draws random numbers; call eval() before exporting, or pass the numbers in"
    for given in instruction.output_types:
        if any(extent.kind != "exact" for extent in given.extents):
            return about_type(given)
    return "it has no StableHLO form; register a decomposition for it"
