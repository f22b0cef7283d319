"""`transpile graph`: a model's graphs before and after the passes, with the report."""

from __future__ import annotations

import argparse
import contextlib
import sys
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from transpile.cli.options import program_of
from transpile.cli.script_recorder import Subject
from transpile.cli.script_run import ScriptRun
from transpile.errors import UsageError
from transpile.graph import programs
from transpile.graph.backends import fx
from transpile.graph.decompositions.table import DecompositionTable
from transpile.graph.editing.goal import Goal
from transpile.graph.listing import listing
from transpile.graph.passes.definition import PassError
from transpile.graph.pipeline import Job, Pipeline
from transpile.live import compiled as live
from transpile.live._dynamo import measuring
from transpile.live.explain.calls import Call
from transpile.live.explain.measurement import WARM_UP_CALLS, name_of
from transpile.live.explain.output_capture import captured_output
from transpile.terminal import print_encodable


def run(options: argparse.Namespace) -> int:
    """Returns the exit status."""
    table = DecompositionTable(options.decompositions or "none")
    job = Job(Pipeline(fast_math=options.fast_math, verify=options.verify, decompositions=table))
    target, *arguments = program_of(options)
    if options.is_module or not target.endswith(".pt2"):
        return _Run(options, job).run()
    if arguments:
        raise UsageError(f"a saved program takes no arguments; put {arguments[0]} before it")
    shown: list[str] = []
    try:
        programs.optimised(_load(target), job.table, job.goal, _showing(job, shown))
    except PassError as error:
        print(f"transpile: {error}", file=sys.stderr)
        return 1
    print(f"== {target}", *shown, sep="\n\n")
    return 0


def _load(path: str) -> torch.export.ExportedProgram:
    if not zipfile.is_zipfile(path):
        raise UsageError(f"cannot load {path}: it is not a file that torch.export.save wrote")
    try:
        return torch.export.load(path)
    except Exception as error:
        raise UsageError(f"cannot load {path}: {error}") from None


def _showing(job: Job, shown: list[str]) -> Any:
    def optimise(module: GraphModule, goal: Goal, inputs: Mapping[str, Any]) -> None:
        before = listing(module)
        report = job.run(module, goal, inputs)
        has_changed = any(one.rewrites for one in report.passes)
        after = f"After:\n{listing(module)}" if has_changed else "After: the same."
        shown.append(f"Before:\n{before}\n\n{after}\n\n{report}")

    return optimise


class _Run(ScriptRun):
    _IF_NO_MODEL = "so there is no graph to show; hand a model to torch.compile and call it"

    def __init__(self, options: argparse.Namespace, job: Job) -> None:
        super().__init__(options)
        self._job = job

    def _report(self, subjects: list[Subject]) -> int:
        for subject in subjects:
            for call in subject.calls:
                name = name_of(subject.model)
                try:
                    graphs = self._graphs(subject, call)
                except Exception as error:
                    if isinstance(cause := getattr(error, "inner_exception", None), PassError):
                        self._note(f"{name}: {cause}")
                        return 1
                    self._show_traceback(error)
                    return self._fail(f"could not trace {name}: {type(error).__name__}: {error}")
                title = f"== {name}, with{'' if call.modes.gradients else 'out'} gradients"
                if not graphs:
                    print_encodable(self._out, f"{title}: no graph ran\n")
                for number, text in enumerate(graphs, 1):
                    print_encodable(
                        self._out, f"{title}: graph {number} of {len(graphs)}\n\n{text}\n"
                    )
        return 0

    def _graphs(self, subject: Subject, call: Call) -> list[str]:
        """Those that a call runs once the model is repaired."""
        ran: dict[object, list[str]] = {}

        def transpile_fx(module: GraphModule, inputs: list[Any]) -> Any:
            """The runtime knows by this name that the passes will run."""
            shown: list[str] = []
            compiled = fx.compile_with(self._job, module, inputs, _showing(self._job, shown))

            def noting(*args: Any) -> Any:
                ran[compiled] = shown
                return compiled(*args)

            return noting

        kept = {key: subject.options[key] for key in {"dynamic", "fullgraph"} & {*subject.options}}
        with contextlib.ExitStack() as stack:
            stack.callback(call.state.restore)
            stack.enter_context(measuring.compiling_aside(inductor=False, capture=False))
            stack.enter_context(captured_output())
            model = live.compile(subject.model, enable=subject.enable, backend=transpile_fx, **kept)
            stack.callback(live.undo, model)
            for prepare in (call.prepare, *[call.arguments] * (WARM_UP_CALLS - 1)):
                ran.clear()
                with call.modes.entered():
                    prepare().give_to(model)
        return [text for shown in ran.values() for text in shown]
