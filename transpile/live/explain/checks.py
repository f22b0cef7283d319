"""Sums up the comparisons of all calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from transpile.live.breaks import headline
from transpile.live.explain.calls import Call
from transpile.live.explain.comparison import PARTS, Comparison
from transpile.live.explain.results import Check, RecordedGraph
from transpile.live.explain.runs import Kind, Outcome
from transpile.live.explain.wording import count


@dataclass
class Compiled:
    """How a call went on one of the two sides."""

    comparison: Comparison
    graphs: tuple[RecordedGraph, ...]


@dataclass
class Trial:
    call: Call
    eager: Outcome
    is_given: bool
    """False for a repeat of a given call, on the model as that left it."""
    sides: list[Compiled] = field(default_factory=list)
    """Under `torch.compile`, and then repaired."""
    nondeterministic: frozenset[str] = frozenset()
    """The parts in which two eager runs differ."""


def checks_of(trials: Sequence[Trial]) -> dict[str, Check]:
    return {part: _check(part, trials) for part in PARTS}


def _check(part: str, trials: Sequence[Trial]) -> Check:
    deterministic = [trial for trial in trials if part not in trial.nondeterministic]
    if not deterministic:
        return Check("skipped", "two eager runs from the same state differ from each other")
    faults = [fault for trial in deterministic for fault in _faults(part, trial)]
    if faults:
        is_shared, _, text = min(faults, key=lambda fault: fault[0])
        others = len({subject for _, subject, _ in faults}) - 1
        return Check("differed", f"{text} (and {others} more)" if others else text, is_shared)
    given = [trial for trial in deterministic if trial.is_given] or deterministic
    if part == "gradients":
        given = [trial for trial in given if trial.sides[1].comparison.has_returned]
        if not given:
            return Check("skipped", "the repaired model raises")
    compared, otherwise = _compared(part, given)
    return Check("matched", compared) if compared else Check("skipped", otherwise)


def _faults(part: str, trial: Trial) -> Iterator[tuple[bool, str, str]]:
    """Whether plain `torch.compile` gets it wrong too, what is wrong, and a sentence."""
    when = "" if trial.is_given else "on a second call, "
    plain, repaired = (side.comparison for side in trial.sides)
    for subject, how in repaired.faults[part].items():
        yield subject in plain.faults[part], subject, f"{when}{subject} {how}"
    for subject, how in repaired.traces[part].items():
        if subject not in plain.traces[part] and subject not in plain.faults[part]:
            yield False, subject, f"{when}{subject} {how}"


def _compared(part: str, trials: Sequence[Trial]) -> tuple[str, str]:
    """What was compared, and what to say if that is nothing."""
    runs = [trial.eager for trial in trials]
    if part == "outputs":
        values = [value for run in runs for value in run.outputs.values() if value is not None]
        tensors = sum(isinstance(value, torch.Tensor) for value in values)
        others = sum(not isinstance(value, torch.Tensor | Kind) for value in values)
        errors = sum(run.error is not None for run in runs)
        counts = (tensors, "tensor"), (others, "plain value"), (errors, "exception")
        return ", ".join(count(*one) for one in counts if one[0]), "the model returns no values"
    if part == "gradients":
        tensors = sum(gradient is not None for run in runs for gradient in run.gradients.values())
        if error := next((run.backward_error for run in runs if run.backward_error), None):
            why = f"the backward pass fails in eager mode: {headline(error)[:200]}"
        elif any(trial.call.modes.gradients for trial in trials):
            why = "no output needs a gradient"
        else:
            why = "gradients are off"
        return count(tensors, "tensor") if tensors else "", why
    if part == "messages":
        lines = sum(len(run.messages.splitlines()) for run in runs)
        return count(lines, "line") if lines else "", "nothing is printed, logged or warned"
    return "model, arguments and random generators", ""
