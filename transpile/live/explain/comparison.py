"""Compares a compiled run with an eager one."""

from __future__ import annotations

import collections
import itertools
import re
from typing import Any

import torch

from transpile.live.breaks import headline
from transpile.live.explain import tolerances
from transpile.live.explain.calls import Call
from transpile.live.explain.runs import Kind, Outcome

PARTS = ("outputs", "gradients", "state", "messages")

_AUTOGRAD_NOTE = re.compile(r",\s+(grad_fn=<\w+>|requires_grad=True)")
_ABSENT = Kind("absent")


class Comparison:
    def __init__(self, expected: Outcome, found: Outcome, call: Call) -> None:
        self.faults: dict[str, dict[str, str]] = {part: {} for part in PARTS}
        """For each part, what is wrong and how."""
        self.traces: dict[str, dict[str, str]] = {part: {} for part in PARTS}
        """The same where all values agree. Any graph leaves some, so only new ones are reported."""
        self.has_returned = found.error is None
        self.has_raised = bool(found.error or found.backward_error)
        self._expected, self._found = expected, found
        # Under autocast or in a half model, float32 results come from coarser arithmetic.
        dtypes = [dtype for _, dtype in call.modes.autocast]
        dtypes += [saved.data.dtype for saved in call.state.saved.values() if saved.requires_grad]
        dtypes += [v.dtype for v in expected.outputs.values() if isinstance(v, torch.Tensor)]
        self._coarsest = tolerances.tolerance_of(dtypes)
        if expected.error or found.error:
            self._compare_errors()
        else:
            self._compare_outputs()
            self._compare_gradients()
        self._compare_memory()
        self._compare_state()
        self._compare_messages()
        del self._expected, self._found  # They hold a gradient for each parameter.

    def _compare_errors(self) -> None:
        expected, found = self._expected.error, self._found.error
        if type(expected) is not type(found) or not _is_same_message(str(expected), str(found)):
            how = f"{_ending(found)}, but in eager mode {_ending(expected)}"
            self.faults["outputs"]["the call"] = how

    def _compare_outputs(self) -> None:
        expected, found = self._expected, self._found
        for name in {**expected.outputs, **found.outputs}:
            pair = expected.outputs.get(name, _ABSENT), found.outputs.get(name, _ABSENT)
            self._compare("outputs", name, *pair)
        for name in sorted(found.tracked - expected.tracked):
            self.traces["gradients"][name] = "needs a gradient, but not in eager mode"
        for name in sorted(expected.tracked - found.tracked):
            self.faults["gradients"][name] = "no longer needs a gradient"

    def _compare_gradients(self) -> None:
        expected, found = self._expected, self._found
        if found.backward_error and not expected.backward_error:
            self.faults["gradients"]["the backward pass"] = _ending(found.backward_error)
            return
        # A gradient that should be zero is the rounding error of numbers as large as the others.
        present = (gradient for gradient in expected.gradients.values() if gradient is not None)
        scale = max(map(tolerances.scale_of, present), default=0.0) / 10
        # After an error, there are only those that the call's own backward pass has left.
        for name in {**expected.gradients, **({} if expected.backward_error else found.gradients)}:
            ours, theirs = expected.gradients.get(name), found.gradients.get(name)
            subject = name if name.endswith(".grad") else f"the gradient of {name}"
            given = [gradient for gradient in (ours, theirs) if gradient is not None]
            if len(given) == 1 and not given[0].to_dense().any():
                how = "is zero, not None" if ours is None else "is None, not zero"
                self.traces["gradients"][subject] = how
            else:
                self._compare("gradients", subject, ours, theirs, scale)

    def _compare_memory(self) -> None:
        expected, found = self._expected, self._found
        both = [name for name in expected.storages if name in found.storages]
        hows = {
            **dict.fromkeys(_parted(both, found, expected), "shares memory, but not in eager mode"),
            **dict.fromkeys(_parted(both, expected, found), "is a copy, not an alias"),
        }
        for name in both:
            if name in expected.unmoved - found.unmoved and not name.endswith(".grad"):
                hows[name] = "is replaced by a copy"
        for name in sorted(found.written - expected.written):
            hows[name] = "is written, but not in eager mode"
        for name, how in hows.items():
            self.traces["outputs" if name in found.outputs else "state"][name] = how

    def _compare_state(self) -> None:
        expected, found = self._expected.state, self._found.state
        for name in {**expected, **found}:
            ours, theirs = expected.get(name, _ABSENT), found.get(name, _ABSENT)
            if not name.startswith("the random generator"):
                self._compare("state", name, ours, theirs)
            elif ours != theirs and _ABSENT not in (ours, theirs):
                self.faults["state"][name] = "is left in another state"

    def _compare_messages(self) -> None:
        expected, found = self._expected.messages, self._found.messages
        if not _is_same_message(expected, found):
            lines = (_AUTOGRAD_NOTE.sub("", text).splitlines() for text in (expected, found))
            pairs = itertools.zip_longest(*lines, fillvalue="")
            unequal = (pair for pair in pairs if not tolerances.is_same_text(*pair))
            ours, theirs = next(unequal, (expected, found))
            self.faults["messages"]["the call"] = f"says {theirs[:80]!r}, not {ours[:80]!r}"
        elif _AUTOGRAD_NOTE.findall(expected) != _AUTOGRAD_NOTE.findall(found):
            self.traces["messages"]["a printed tensor"] = "shows another grad_fn or requires_grad"

    def _compare(self, part: str, name: str, ours: Any, theirs: Any, scale: float = 0.0) -> None:
        if how := tolerances.difference(ours, theirs, self._coarsest, scale):
            self.faults[part][name] = how


def _parted(names: list[str], first: Outcome, second: Outcome) -> list[str]:
    """Those that share memory in `first` and not in `second`, less those that neither has moved."""
    groups: dict[int, list[str]] = collections.defaultdict(list)
    for name in names:
        groups[first.storages[name]].append(name)
    parted = (group for group in groups.values() if len({second.storages[n] for n in group}) > 1)
    return [
        name for group in parted for name in group if name not in first.unmoved & second.unmoved
    ]


def _is_same_message(expected: str, found: str) -> bool:
    return tolerances.is_same_text(_AUTOGRAD_NOTE.sub("", expected), _AUTOGRAD_NOTE.sub("", found))


def _ending(error: Exception | None) -> str:
    return (
        "returns" if error is None else f"raises {type(error).__name__} ({headline(error)[:200]})"
    )
