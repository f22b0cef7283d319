"""From an exported program to StableHLO."""

from __future__ import annotations

import functools
from typing import Any

from torch.export import ExportedProgram

from transpile.graph.decompositions.table import Decompositions
from transpile.graph.lowering.program import LoweredProgram
from transpile.graph.lowering.view import decomposed, view_of
from transpile.graph.stablehlo.calling_convention import Convention
from transpile.graph.stablehlo.emitter import emit
from transpile.graph.stablehlo.runner import Runner


def to_stablehlo(
    program: ExportedProgram, decompositions: Decompositions | None = None
) -> StableHLOModule:
    """Emits `program`, which must have static shapes. This needs no jax.

    `decompositions` replaces the "lowering" preset. Raises `UnsupportedProgramError`, which lists
    every obstacle with its line.
    """
    functional = decomposed(program, decompositions)
    view = view_of(functional, program)
    return StableHLOModule(view, Convention(functional, view, program))


class StableHLOModule:
    """What `to_stablehlo` returns. Call it as the model is called, to run it through jax."""

    def __init__(self, program: LoweredProgram, convention: Convention) -> None:
        self.program, self._convention = program, convention
        self.text, checks = emit(program)
        """Its `main` takes `program.inputs`, and gives `program.outputs` and then `checks`."""
        self.checks = tuple(check.message for check in checks)
        """What it means if each of the last outputs is false."""
        self._errors = [check.error for check in checks]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._convention.inputs(args, kwargs)
        outputs, count = self._runner(inputs), len(self.program.outputs)
        for holds, error, message in zip(outputs[count:], self._errors, self.checks, strict=True):
            if not holds:
                raise error(message)
        return self._convention.finish(inputs, outputs[:count])

    def __str__(self) -> str:
        return self.text

    @functools.cached_property
    def _runner(self) -> Runner:
        ports = enumerate(self.program.inputs)
        return Runner(self.text, {place for place, port in ports if port.kind != "argument"})
