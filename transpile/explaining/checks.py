"""Sums up the comparisons of all calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from transpile.explaining.calls import Call
from transpile.explaining.comparison import PARTS, Comparison
from transpile.explaining.results import Check, Difference, Fragment
from transpile.explaining.runs import Kind, Outcome
from transpile.explaining.wording import count


@dataclass
class Compiled:
    """How a call went on one of the two sides."""

    comparison: Comparison
    graphs: tuple[Fragment, ...]


@dataclass
class Trial:
    call: Call
    eager: Outcome
    unsteady: frozenset[str]
    """The parts in which two eager runs differ."""
    is_given: bool
    """False for a repeat of a given call, on the model as that left it."""
    before: Compiled | None = None
    after: Compiled | None = None


def checks_of(trials: Sequence[Trial]) -> dict[str, Check]:
    return {part: _check(part, trials) for part in PARTS}


def differences_of(trials: Sequence[Trial]) -> tuple[Difference, ...]:
    """What plain `torch.compile` changes as well is not due to a repair."""
    found: dict[Any, dict[str, None]] = {}
    for trial in trials:
        assert trial.before and trial.after
        for kind, subjects in trial.after.comparison.allowed.items():
            for subject in subjects:
                if subject not in trial.before.comparison.allowed[kind]:
                    found.setdefault(kind, {})[subject] = None
    return tuple(Difference(kind, tuple(subjects)) for kind, subjects in found.items())


def _check(part: str, trials: Sequence[Trial]) -> Check:
    steady = [trial for trial in trials if part not in trial.unsteady]
    if not steady:
        return Check("skipped", "two eager runs from the same state differ from each other")
    failed = [t for t in steady if t.after and t.after.comparison.faults[part]]
    if not failed:
        given = [trial for trial in steady if trial.is_given] or steady
        compared, otherwise = _compared(part, given)
        return Check("matched", compared) if compared else Check("skipped", otherwise)
    ours = [t for t in failed if t.before and not t.before.comparison.faults[part]]
    worst = (ours or failed)[0]
    assert worst.after
    first, *others = worst.after.comparison.faults[part]
    detail = f"{first} (and {len(others)} more)" if others else first
    return Check("differed", detail if worst.is_given else f"on a second call, {detail}", not ours)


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
            why = f"the backward pass fails in eager mode: {str(error).partition(chr(10))[0]}"
        elif any(trial.call.modes.gradients for trial in trials):
            why = "no output needs a gradient"
        else:
            why = "gradients are off"
        return count(tensors, "tensor") if tensors else "", why
    if part == "messages":
        lines = sum(len(run.messages.splitlines()) for run in runs)
        return count(lines, "line") if lines else "", "nothing is printed, logged or warned"
    return "model, arguments and random generators", ""
