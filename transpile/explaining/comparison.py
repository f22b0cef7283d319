"""Compares a compiled run with an eager one, and tells the promise's differences from faults."""

from __future__ import annotations

import collections
import itertools
import re
from typing import Any

import torch

from transpile.explaining import closeness
from transpile.explaining.calls import Call
from transpile.explaining.runs import Kind, Outcome

PARTS = ("outputs", "gradients", "state", "messages")

_AUTOGRAD_NOTE = re.compile(r",\s+(grad_fn=<\w+>|requires_grad=True)")
_ABSENT = Kind("absent")
_EMPTY = (_ABSENT, None)


class Comparison:
    """`is_from_graph` says whether the error of `found`, if any, came out of a graph."""

    def __init__(
        self, expected: Outcome, found: Outcome, call: Call, is_from_graph: bool = False
    ) -> None:
        self.faults: dict[str, list[str]] = {part: [] for part in PARTS}
        self.allowed: dict[str, list[str]] = collections.defaultdict(list)
        """The subjects of each kind of `Difference`."""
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
        self._compare_state()
        self._compare_messages()
        del self._expected, self._found  # They hold a gradient for each parameter.

    def _compare_errors(self, is_from_graph: bool) -> None:
        expected, found = self._expected.error, self._found.error
        if type(expected) is type(found) and _is_same_message(str(expected), str(found)):
            if is_from_graph:
                self.allowed["guard-raised-in-graph"].append(type(found).__name__)
            return
        self.faults["outputs"].append(f"it {_ending(found)}, but eager mode {_ending(expected)}")
        if is_from_graph and not expected and isinstance(found, OverflowError | ValueError):
            self.allowed["number-out-of-range"].append(type(found).__name__)

    def _compare_outputs(self) -> None:
        expected, found = self._expected, self._found
        for name in {**expected.outputs, **found.outputs}:
            pair = expected.outputs.get(name, _ABSENT), found.outputs.get(name, _ABSENT)
            self._compare("outputs", name, *pair)
        self.allowed["result-needs-gradient"] += sorted(found.tracked - expected.tracked)
        for name in sorted(expected.tracked - found.tracked):
            self.faults["gradients"].append(f"{name} no longer needs a gradient")

    def _compare_gradients(self) -> None:
        expected, found = self._expected, self._found
        if expected.backward_error:
            return
        if found.backward_error:
            self.faults["gradients"].append(f"the backward pass {_ending(found.backward_error)}")
            return
        # A gradient that should be zero is the rounding error of numbers as large as the others.
        present = (gradient for gradient in expected.gradients.values() if gradient is not None)
        scale = max(map(closeness.scale_of, present), default=0.0) / 10
        for name in {**expected.gradients, **found.gradients}:
            ours, theirs = expected.gradients.get(name), found.gradients.get(name)
            if ours is None and theirs is not None and not theirs.to_dense().any():
                self.allowed["none-gradient-became-zero"].append(name.removesuffix(".grad"))
            elif ours is None or theirs is not None or ours.to_dense().any():
                self._compare("gradients", f"the gradient of {name}", ours, theirs, scale)

    def _compare_aliases(self) -> None:
        expected, found = self._expected, self._found
        groups: dict[int, list[str]] = collections.defaultdict(list)
        for name, storage in expected.storages.items():
            if name in found.storages:
                groups[storage].append(name)
        for first, *others in groups.values():
            copies = (name for name in others if found.storages[name] != found.storages[first])
            self.allowed["alias-became-copy"] += [f"{name} and {first}" for name in copies]
        self.allowed["counted-as-written"] += sorted(found.written - expected.written)

    def _compare_state(self) -> None:
        expected, found = self._expected.state, self._found.state
        early: list[str] = []
        for name in {**expected, **found}:
            ours, theirs = expected.get(name, _ABSENT), found.get(name, _ABSENT)
            if name.startswith(tuple(f"{cache}{mark}" for cache in early for mark in ".[")):
                continue
            if _is_empty(ours) and not _is_empty(theirs) and re.search(r"\.\w+$", name):
                early.append(name)
            elif _is_number_as_tensor(ours, theirs):
                self.allowed["number-became-tensor"].append(name)
            elif not name.startswith("the random generator"):
                self._compare("state", name, ours, theirs)
            elif ours != theirs and _ABSENT not in (ours, theirs):
                self.faults["state"].append(f"{name} is left in another state")
        self.allowed["cache-filled-early"] += early

    def _compare_messages(self) -> None:
        expected, found = self._expected.messages, self._found.messages
        if not _is_same_message(expected, found):
            lines = (_AUTOGRAD_NOTE.sub("", text).splitlines() for text in (expected, found))
            pairs = itertools.zip_longest(*lines, fillvalue="")
            ours, theirs = next(pair for pair in pairs if not closeness.is_same_text(*pair))
            self.faults["messages"].append(f"it says {theirs[:80]!r}, not {ours[:80]!r}")
        elif found.count("grad_fn=") < expected.count("grad_fn="):
            self.allowed["grad-fn-not-printed"].append("a message")

    def _compare(self, part: str, name: str, ours: Any, theirs: Any, scale: float = 0.0) -> None:
        if how := closeness.difference(ours, theirs, self._coarsest, scale):
            self.faults[part].append(f"{name} {how}")


def _is_empty(value: object) -> bool:
    return any(value is empty for empty in _EMPTY)


def _is_number_as_tensor(ours: object, theirs: object) -> bool:
    if not (isinstance(ours, int | float) and isinstance(theirs, torch.Tensor)) or theirs.dim():
        return False
    return not closeness.difference(float(ours), float(theirs))


def _is_same_message(expected: str, found: str) -> bool:
    return closeness.is_same_text(_AUTOGRAD_NOTE.sub("", expected), _AUTOGRAD_NOTE.sub("", found))


def _ending(error: Exception | None) -> str:
    if error is None:
        return "returns"
    return f"raises {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
