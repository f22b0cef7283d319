"""The graph stage: passes, decompositions, custom operators and StableHLO."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transpile.graph.decompositions.check import check_decomposition as check_decomposition
    from transpile.graph.decompositions.table import DecompositionTable as DecompositionTable
    from transpile.graph.editing.editor import GraphEditor as GraphEditor
    from transpile.graph.lowering.errors import LoweringError as LoweringError
    from transpile.graph.lowering.errors import MissingOutputError as MissingOutputError
    from transpile.graph.lowering.errors import NonStaticExtentError as NonStaticExtentError
    from transpile.graph.lowering.errors import UnevaluableExtentError as UnevaluableExtentError
    from transpile.graph.lowering.errors import UnsupportedProgramError as UnsupportedProgramError
    from transpile.graph.lowering.program import Instruction as Instruction
    from transpile.graph.lowering.program import LoweredProgram as LoweredProgram
    from transpile.graph.lowering.program import Slot as Slot
    from transpile.graph.lowering.view import lower as lower
    from transpile.graph.operators.module import OperatorModule as OperatorModule
    from transpile.graph.operators.operator import Operator as Operator
    from transpile.graph.operators.types import TensorType as TensorType
    from transpile.graph.passes.definition import Pass as Pass
    from transpile.graph.passes.definition import PassError as PassError
    from transpile.graph.pipeline import Pipeline as Pipeline
    from transpile.graph.stablehlo.api import StableHLOModule as StableHLOModule
    from transpile.graph.stablehlo.api import to_stablehlo as to_stablehlo

# A program pays only for the parts that it uses.
_HOMES = {
    "DecompositionTable": "decompositions.table",
    "GraphEditor": "editing.editor",
    "Instruction": "lowering.program",
    "LoweredProgram": "lowering.program",
    "LoweringError": "lowering.errors",
    "MissingOutputError": "lowering.errors",
    "NonStaticExtentError": "lowering.errors",
    "Operator": "operators.operator",
    "OperatorModule": "operators.module",
    "Pass": "passes.definition",
    "PassError": "passes.definition",
    "Pipeline": "pipeline",
    "Slot": "lowering.program",
    "StableHLOModule": "stablehlo.api",
    "TensorType": "operators.types",
    "UnevaluableExtentError": "lowering.errors",
    "UnsupportedProgramError": "lowering.errors",
    "check_decomposition": "decompositions.check",
    "lower": "lowering.view",
    "to_stablehlo": "stablehlo.api",
}

if not TYPE_CHECKING:  # A visible __getattr__ would hide misspelt names from type checkers.
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
