"""Compares a compiled run with an eager one, and tells the promise's differences from faults."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable
from typing import Any

import torch

from transpile.explaining import closeness
from transpile.explaining.calls import Call
from transpile.explaining.runs import Kind, Outcome
from transpile.explaining.wording import first_sentence

PARTS = ("outputs", "gradients", "state", "messages")

_AUTOGRAD_NOTE = re.compile(r",\s+(grad_fn=<\w+>|requires_grad=True)")
_ABSENT = Kind("absent")


class Comparison:
    """`is_from_graph` says whether the error of `found`, if any, came out of a graph."""

    def __init__(
        self, expected: Outcome, found: Outcome, call: Call, is_from_graph: bool = False
    ) -> None:
        self.faults: dict[str, dict[str, str]] = {part: {} for part in PARTS}
        """For each part, what is wrong and how."""
        self.allowed: dict[str, list[str]] = collections.defaultdict(list)
        """The subjects of each kind of `Difference`."""
        self.has_returned = found.error is None
        self.has_raised = bool(found.error or found.backward_error)
        self._expected, self._found = expected, found
        # Under autocast or in a half model, float32 results come from coarser arithmetic.
        dtypes = [dtype for _, dtype in call.modes.autocast]
        dtypes += [saved.data.dtype for saved in call.state.tensors.values() if saved.requires_grad]
        dtypes += [v.dtype for v in expected.outputs.values() if isinstance(v, torch.Tensor)]
        self._coarsest = closeness.tolerance_of(dtypes)
        if expected.error or found.error:
            self._compare_errors(is_from_graph)
        else:
            self._compare_outputs()
            self._compare_gradients()
            self._compare_aliases()
        self._compare_state(call)
        self._compare_messages()
        del self._expected, self._found  # They hold a gradient for each parameter.

    def _compare_errors(self, is_from_graph: bool) -> None:
        expected, found = self._expected.error, self._found.error
        if type(expected) is type(found) and _is_same_message(str(expected), str(found)):
            if is_from_graph:
                self.allowed["guard-raised-in-graph"].append(type(found).__name__)
            return
        self.faults["outputs"][
            "the call"
        ] = f"{_ending(found)}, but in eager mode {_ending(expected)}"
        if is_from_graph and not expected and isinstance(found, OverflowError | ValueError):
            self.allowed["number-out-of-range"].append(type(found).__name__)

    def _compare_outputs(self) -> None:
        expected, found = self._expected, self._found
        for name in {**expected.outputs, **found.outputs}:
            pair = expected.outputs.get(name, _ABSENT), found.outputs.get(name, _ABSENT)
            self._compare("outputs", name, *pair)
        self.allowed["result-needs-gradient"] += sorted(found.tracked - expected.tracked)
        for name in sorted(expected.tracked - found.tracked):
            self.faults["gradients"][name] = "no longer needs a gradient"

    def _compare_gradients(self) -> None:
        expected, found = self._expected, self._found
        if found.backward_error and not expected.backward_error:
            self.faults["gradients"]["the backward pass"] = _ending(found.backward_error)
            return
        # A gradient that should be zero is the rounding error of numbers as large as the others.
        present = (gradient for gradient in expected.gradients.values() if gradient is not None)
        scale = max(map(closeness.scale_of, present), default=0.0) / 10
        # After an error, there are only those that the call's own backward pass has left.
        for name in {**expected.gradients, **({} if expected.backward_error else found.gradients)}:
            ours, theirs = expected.gradients.get(name), found.gradients.get(name)
            if ours is None and theirs is not None and not theirs.to_dense().any():
                self.allowed["none-gradient-became-zero"].append(name.removesuffix(".grad"))
            elif ours is None or theirs is not None or ours.to_dense().any():
                subject = name if name.endswith(".grad") else f"the gradient of {name}"
                self._compare("gradients", subject, ours, theirs, scale)

    def _compare_aliases(self) -> None:
        expected, found = self._expected, self._found
        groups: dict[int, list[str]] = collections.defaultdict(list)
        for name, storage in expected.storages.items():
            if name in found.storages:
                groups[storage].append(name)
        copies = self._replaced()
        for names in groups.values():
            if len({found.storages[name] for name in names}) > 1:
                copies |= set(names) - found.unmoved
        self.allowed["alias-became-copy"] += sorted(copies)
        self.allowed["counted-as-written"] += sorted(found.written - expected.written)

    def _replaced(self) -> set[str]:
        """The attributes that eager mode leaves alone, and that now hold another tensor."""
        moved = (self._expected.unmoved & self._found.storages.keys()) - self._found.unmoved
        return {name for name in moved if not name.endswith(".grad")}

    def _compare_state(self, call: Call) -> None:
        expected, found = self._expected.state, self._found.state
        copied = self._replaced()
        early: list[str] = []
        for name in {**expected, **found}:
            ours, theirs = expected.get(name, _ABSENT), found.get(name, _ABSENT)
            if _is_part_of(name, early):
                continue
            if theirs is _ABSENT and _is_part_of(name, copied) and name in call.state.reach.names:
                continue  # A copy lacks the Python attributes of its original.
            if _is_empty(ours) and not _is_empty(theirs) and re.search(r"\.\w+$", name):
                early.append(name)
            elif not name.startswith("the random generator"):
                self._compare("state", name, ours, theirs)
            elif ours != theirs and _ABSENT not in (ours, theirs):
                self.faults["state"][name] = "is left in another state"
        self.allowed["cache-filled-early"] += early

    def _compare_messages(self) -> None:
        expected, found = self._expected.messages, self._found.messages
        if not _is_same_message(expected, found):
            lines = (_AUTOGRAD_NOTE.sub("", text).splitlines() for text in (expected, found))
            pairs = itertools.zip_longest(*lines, fillvalue="")
            unequal = (pair for pair in pairs if not closeness.is_same_text(*pair))
            ours, theirs = next(unequal, (expected, found))
            self.faults["messages"]["the call"] = f"says {theirs[:80]!r}, not {ours[:80]!r}"
        elif found.count("grad_fn=") < expected.count("grad_fn="):
            self.allowed["grad-fn-not-printed"].append("a message")

    def _compare(self, part: str, name: str, ours: Any, theirs: Any, scale: float = 0.0) -> None:
        if how := closeness.difference(ours, theirs, self._coarsest, scale):
            self.faults[part][name] = how


def _is_empty(value: object) -> bool:
    return value is None or value is _ABSENT


def _is_part_of(name: str, owners: Iterable[str]) -> bool:
    return name.startswith(tuple(f"{owner}{mark}" for owner in owners for mark in ".["))


def _is_same_message(expected: str, found: str) -> bool:
    return closeness.is_same_text(_AUTOGRAD_NOTE.sub("", expected), _AUTOGRAD_NOTE.sub("", found))


def _ending(error: Exception | None) -> str:
    if error is None:
        return "returns"
    text = first_sentence(error)
    return f"raises {type(error).__name__}{f' ({text})' if text else ''}"
