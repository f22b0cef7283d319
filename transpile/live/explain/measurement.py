"""Runs a model's calls in eager mode, under `torch.compile` and repaired, and compares them."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from transpile.live import compiled as live
from transpile.live._dynamo import measuring
from transpile.live.explain import latency, runs
from transpile.live.explain.breaks import Sites
from transpile.live.explain.call_sequence import CallSequence
from transpile.live.explain.calls import Call
from transpile.live.explain.checks import Compiled, Trial, checks_of
from transpile.live.explain.comparison import Comparison
from transpile.live.explain.compilation_counter import CompilationCounter
from transpile.live.explain.compiler import Compiler, Options
from transpile.live.explain.graph_recorder import GraphRecorder
from transpile.live.explain.output_capture import Transcript
from transpile.live.explain.places import Project
from transpile.live.explain.results import Explanation, Latency
from transpile.live.swaps import suspended

Model = Callable[..., Any]
Progress = Callable[[str, str], None]
"""Takes a phase, and the step within it."""

WARM_UP_CALLS = 3
"""A repaired model has taken its last form by then."""


def explain_calls(
    model: Model,
    calls: Sequence[Call],
    sequence: CallSequence,
    options: Options,
    project: Project,
    progress: Progress,
) -> Explanation:
    """`calls` are compared with eager mode, and compilations are counted over `sequence`.

    Leaves the model as it was at the first call. Raises its error if every call fails.
    """
    compiler = Compiler(model, options, sequence.calls, project)
    with compiler.aside() as transcript, contextlib.ExitStack() as stack:
        bench = _Bench(model, transcript, progress)
        with suspended():
            bench.run_eagerly(calls)
            plain = compiler.plain()
            with plain.log.recording():
                bench.warm_up("torch.compile", before := plain.compiled, calls[0])
                bench.compare("torch.compile", before, plain.recorder)
        measuring.forget_sizes_and_skips()
        repaired = stack.enter_context(compiler.repaired())
        with repaired.log.recording():
            bench.warm_up("repairing", after := repaired.compiled, calls[0])
            bench.run_consecutively(after)
            # Set-up breaks the graph again whenever the model is rolled back, which no user does.
            vanished = {v.found.place: v for v in live.verdicts_of(after) if v.status == "vanished"}
            bench.compare("repairing", after, repaired.recorder)

        changes = live.changes_of(after)
        seen = [verdict.found for verdict in live.verdicts_of(before)]
        verdicts = [vanished.get(one.found.place, one) for one in live.verdicts_of(after)]
        served = [place for place, one in live.handlings_of(before).items() if one.repair]
        sites = Sites(seen, served, verdicts, live.handlings_of(after), changes, project)
        timed = bench.time(before, after) if options.latency else None
        with suspended():
            bench.find_nondeterminism()
            for call in calls:
                _attempt(model, call, sites.coverage.following)
        counter = CompilationCounter(compiler, sequence, progress)
        counter.reuse(plain, repaired, bench.is_stateful)

    pairs = ([side.graphs for side in trial.sides] for trial in bench.later)
    graphs_before, graphs_after = max(pairs, key=lambda pair: (len(pair[1]), len(pair[0])))
    return Explanation(
        name=name_of(model),
        backend=options.backend if isinstance(options.backend, str) else name_of(options.backend),
        calls=len(calls),
        breaks=sites.breaks(),
        before=graphs_before,
        after=graphs_after,
        checks=checks_of(bench.trials),
        branches=sites.branches(),
        rewrites={project.place(change.file, change.line): change for change in changes},
        latency=timed,
        compilations=counter.counts(model, project),
    )


class _Bench:
    def __init__(self, model: Model, transcript: Transcript, progress: Progress) -> None:
        self._model, self._transcript, self._progress = model, transcript, progress
        self.trials: list[Trial] = []
        self.later: list[Trial] = []
        """For each call, its form on a model that has been called before."""
        self.is_stateful = False
        """Whether a call changes Python objects, so that guards see the order of the calls."""

    def run_eagerly(self, calls: Sequence[Call]) -> None:
        for number, call in enumerate(calls, 1):
            self._progress("eager", f"call {number} of {len(calls)}")
            self.trials.append(later := self._trial(call, is_given=True))
            # A first call may set things up, and break the graph for that alone.
            if later.eager.error is None:
                _attempt(self._model, call)
                self.is_stateful |= call.has_changed_objects()
                if not (again := call.repeated()).state.is_like(call.state):
                    repeat = self._trial(again, is_given=False)
                    if repeat.eager.error is None:
                        self.trials.append(later := repeat)
            self.later.append(later)
        if (error := self.trials[0].eager.error) and all(one.eager.error for one in self.trials):
            raise error

    def _trial(self, call: Call, is_given: bool) -> Trial:
        _attempt(self._model, call)  # Some messages come only once in a process.
        return Trial(call, runs.run(self._model, call, self._transcript), is_given)

    def find_nondeterminism(self) -> None:
        """A model may read a clock, or other state that cannot be rolled back. That is no fault."""
        for trial in self.trials:
            if any(trial.sides[1].comparison.faults.values()):
                again = runs.run(self._model, trial.call, self._transcript)
                faults = Comparison(trial.eager, again, trial.call).faults
                trial.nondeterministic = frozenset(part for part in faults if faults[part])

    def warm_up(self, label: str, compiled: Model, first: Call) -> None:
        """As in a program, only one call finds the model new."""
        calls = [first, *(trial.call for trial in self.later * (WARM_UP_CALLS - 1))]
        for number, call in enumerate(calls, 1):
            self._progress(label, f"run {number} of {len(calls)}")
            _attempt(compiled, call)

    def run_consecutively(self, compiled: Model) -> None:
        """State that changes with every call can cost a repair, but only from the third call on."""
        for call in [trial.call for trial in self.later if not trial.is_given][:1]:
            for _ in range(WARM_UP_CALLS):
                _attempt(compiled, call)
                call = call.repeated()

    def compare(self, label: str, compiled: Model, recorder: GraphRecorder) -> None:
        self._progress(label, "comparing")
        for trial in sorted(self.trials, key=lambda trial: trial.is_given):
            recorder.ran.clear()
            outcome = runs.run(compiled, trial.call, self._transcript, like=trial.eager)
            comparison = Comparison(trial.eager, outcome, trial.call)
            trial.sides.append(Compiled(comparison, tuple(recorder.ran)))

    def time(self, before: Model, after: Model) -> Latency | None:
        self._progress("timing", "in alternating rounds")
        for trial in self.later:
            if not (trial.eager.error or any(side.comparison.has_raised for side in trial.sides)):
                backward = bool(trial.eager.tracked and trial.eager.gradients)
                return latency.measure(before, after, trial.call, backward, not trial.is_given)
        return None


def _attempt(
    function: Model, call: Call, under: Callable[[], Any] = contextlib.nullcontext
) -> None:
    """An error shows in the runs that are compared, too."""
    arguments = call.prepare()
    with contextlib.suppress(Exception), call.modes.entered(), under():
        arguments.give_to(function)


def name_of(model: object) -> str:
    if isinstance(model, functools.partial):
        return name_of(model.func)
    if inspect.isbuiltin(model):
        return model.__name__
    named = model if inspect.isroutine(model) else type(model)
    return str(getattr(named, "__qualname__", named)).rpartition("<locals>.")[2]
