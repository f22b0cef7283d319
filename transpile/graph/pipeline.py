"""`Pipeline`: passes and their settings."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any, overload

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from transpile.graph import modules, pass_manager, programs
from transpile.graph.decompositions.table import Decompositions, DecompositionTable, as_table
from transpile.graph.editing.goal import Goal
from transpile.graph.passes.defaults import DEFAULTS
from transpile.graph.passes.definition import Pass
from transpile.graph.report import Report
from transpile.graph.verifying.verifier import Verifier

MOST_REPORTS = 100


class Pipeline:
    """Decomposes a graph, and then runs passes on it until none changes it.

    The graph's results stay the same bit for bit, unless `fast_math` is on. `freeze` takes weights
    for constants, for inference. `verify` runs the graph after each pass, and raises PassError for
    the first that changes a result. The nodes for which `protect` is true stay, with their values.
    """

    def __init__(
        self,
        *,
        fast_math: bool = False,
        freeze: bool = False,
        verify: bool = False,
        decompositions: Decompositions | None = None,
        protect: Callable[[Node], bool] | None = None,
    ) -> None:
        for name, flag in {"fast_math": fast_math, "freeze": freeze, "verify": verify}.items():
            if not isinstance(flag, bool):
                raise TypeError(f"`{name}` must be True or False, not {flag!r}")
        if protect is not None and not callable(protect):
            raise TypeError(f"`protect` must be a function of a node, not {protect!r}")
        self._goal = Goal(fast_math=fast_math, freeze=freeze, protect=protect)
        self._verifies, self._table = verify, as_table(decompositions).copy()
        self._passes = {one.name: one for one in DEFAULTS}
        self._reports: collections.deque[Report] = collections.deque(maxlen=MOST_REPORTS)

    @property
    def passes(self) -> tuple[Pass, ...]:
        """In the order in which they run."""
        return tuple(sorted(self._passes.values(), key=lambda one: -one.priority))

    @property
    def freeze(self) -> bool:
        """Whether its results are for inference only."""
        return self._goal.freeze

    @property
    def reports(self) -> tuple[Report, ...]:
        """One for each of the latest graphs that it has run on, the newest last."""
        return tuple(self._reports)

    def add(self, new: Pass) -> None:
        if not isinstance(new, Pass):
            raise TypeError(f"a Pass is needed, such as Pass('name', function), not {new!r}")
        if new.name in self._passes:
            raise ValueError(f"there is a pass named {new.name!r} already; remove it first")
        self._passes[new.name] = new

    def remove(self, name: str) -> Pass:
        if name not in self._passes:
            raise ValueError(f"no pass is named {name!r}; there are {', '.join(self._passes)}")
        return self._passes.pop(name)

    @overload
    def run(self, program: ExportedProgram) -> ExportedProgram: ...
    @overload
    def run(self, program: GraphModule) -> GraphModule: ...
    def run(self, program: ExportedProgram | GraphModule) -> ExportedProgram | GraphModule:
        """An optimised copy of an exported program, or of an ATen graph from `make_fx`."""
        job = Job(self)
        if isinstance(program, ExportedProgram):
            return programs.optimised(program, job.table, job.goal, job.run)
        if isinstance(program, GraphModule):
            return modules.optimised(program, job.table, job.goal, job.run)
        raise TypeError(
            f"an ExportedProgram or a GraphModule is needed, not {type(program).__name__}; "
            "for a model, use transpile.export(model, args, pipeline=...)"
        )


class Job:
    """A pipeline as it is now, with the insides that backends need."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.goal, self.passes, self.verifies = pipeline._goal, pipeline.passes, pipeline._verifies
        self.table: DecompositionTable = pipeline._table
        self._reports = pipeline._reports

    def run(
        self, module: GraphModule, goal: Goal, inputs: Mapping[str, Any], recurses: bool = True
    ) -> Report:
        """Changes `module` in place. `inputs` are real values of placeholders, by name."""
        editors = pass_manager.editors_for(module, goal, recurses)
        verifier = Verifier(editors[0], inputs) if self.verifies else None
        report = pass_manager.run_rounds(editors, self.passes, verifier)
        self._reports.append(report)
        return report
