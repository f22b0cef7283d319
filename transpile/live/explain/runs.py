"""Runs a call once, and records its outputs, gradients, state and messages."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from transpile.live._dynamo import measuring
from transpile.live.explain.calls import Arguments, Call
from transpile.live.explain.output_capture import Transcript
from transpile.live.state.holders import ATOMS
from transpile.live.state.tensors import frozen, storage_of
from transpile.live.state.walk import Walk
from transpile.runtime._private import generators


@dataclass(frozen=True)
class Kind:
    """Stands for an object whose parts are listed under names of their own."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass
class Outcome:
    error: Exception | None
    messages: str
    outputs: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    """The model and the arguments, after the call."""
    gradients: dict[str, torch.Tensor | None] = field(default_factory=dict)
    backward_error: Exception | None = None
    tracked: set[str] = field(default_factory=set)
    """The outputs that need gradients."""
    storages: dict[str, int] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)
    unmoved: set[str] = field(default_factory=set)
    """The names whose tensor lies in the same memory as before the call."""


def run(
    function: Callable[..., Any], call: Call, transcript: Transcript, like: Outcome | None = None
) -> Outcome:
    """Backpropagates from the outputs that need gradients, or that did in `like`."""
    arguments = call.prepare()
    start = call.walk(arguments).tensors
    versions = {name: _version(tensor) for name, tensor in start.items()}
    storages = {name: storage_of(tensor) for name, tensor in start.items()}
    result, error = None, None
    transcript.take()
    try:
        with call.modes.entered():
            result = arguments.give_to(function)
    except Exception as raised:
        error = raised
    outcome = Outcome(error, transcript.take())

    left, returned = call.walk(arguments), call.walk_output(result)
    outcome.state, outcome.outputs = _values(left, call), _values(returned, call)
    for name, (get_state, _) in generators.accessors().items():
        outcome.state[f"the random generator of {name}"] = _fingerprint(get_state())
    outputs = returned.tensors
    tensors = {**left.tensors, **outputs}
    outcome.storages = {n: key for n, tensor in tensors.items() if (key := storage_of(tensor))}
    outcome.written = {n for n, tensor in start.items() if _version(tensor) != versions[n]}
    outcome.unmoved = {name for name, key in outcome.storages.items() if storages.get(name) == key}
    outcome.tracked = {name for name, tensor in outputs.items() if tensor.requires_grad}

    leaves = leaves_of(call, arguments)
    for name, leaf in leaves.items():  # The call may have run a backward pass of its own.
        if leaf.is_leaf and leaf.grad is not None and not _had_gradient(call, leaf):
            outcome.gradients[f"{name}.grad"] = frozen(leaf.grad)
    names = sorted(outcome.tracked & (like or outcome).tracked)
    if names and leaves and call.modes.gradients:
        try:
            ends = [outputs[name] for name in names]
            found = backward(ends, list(leaves.values()), _weights(ends))
        except Exception as raised:
            outcome.backward_error = raised
        else:
            copies = (None if gradient is None else frozen(gradient) for gradient in found)
            outcome.gradients.update(zip(leaves, copies, strict=True))
    return outcome


def leaves_of(call: Call, arguments: Arguments) -> dict[str, torch.Tensor]:
    """All that a gradient can be asked for."""
    with measuring.as_plain_tensors():
        held = {
            id(tensor): (name, tensor)
            for name, tensor in reversed(call.state.tensors.items())
            if tensor.requires_grad and tensor.is_leaf
        }
    return {**dict(reversed(held.values())), **arguments.leaves}


def backward(
    outputs: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor | None]:
    try:
        # The model may hold a tensor whose graph the user still needs.
        return torch.autograd.grad(outputs, leaves, weights, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
    for leaf in leaves:  # Reentrant checkpointing works only this way.
        leaf.grad = None
    torch.autograd.backward(outputs, weights, retain_graph=True)
    return [leaf.grad for leaf in leaves]


def _weights(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The same on every run. Equal weights would cancel out after a softmax."""
    generator = torch.Generator().manual_seed(0)
    return [(torch.rand(o.shape, generator=generator, device="cpu") + 0.5).to(o) for o in outputs]


def _had_gradient(call: Call, leaf: torch.Tensor) -> bool:
    saved = call.state.saved.get(id(leaf.grad))
    return bool(saved and leaf.grad is not None and saved.holds(leaf.grad))


def _version(tensor: torch.Tensor) -> int | None:
    with measuring.as_plain_tensors():
        return measuring.version(tensor)


def _values(found: Walk, call: Call) -> dict[str, Any]:
    """Gradients are compared apart."""
    return {
        name: _value(value, call)
        for name, value in found.names.items()
        if not (name.endswith(".grad") or _is_buffer_mark(name, found))
        and type(value) is not types.ModuleType
    }


def _is_buffer_mark(name: str, found: Walk) -> bool:
    owner, _, attribute = name.rpartition(".")
    is_on_tensor = issubclass(type(found.names.get(owner)), torch.Tensor)
    return is_on_tensor and attribute in measuring.BUFFER_MARKS


def _value(value: Any, call: Call) -> Any:
    kind, numpy = type(value), sys.modules.get("numpy")
    if issubclass(kind, torch.Tensor):
        saved = call.state.saved.get(id(value))
        with measuring.as_plain_tensors():
            is_saved = saved is not None and saved.holds(value)
        return saved.data if saved and is_saved else frozen(value)
    if numpy and issubclass(kind, numpy.ndarray | numpy.generic):
        try:
            return torch.from_numpy(numpy.array(value, order="C"))
        except (TypeError, ValueError):  # It holds text or objects.
            return repr(value.tolist())
    if issubclass(kind, torch.Generator):
        return value.get_state()
    if issubclass(kind, set | frozenset):
        return Kind(f"a set of {len(value)}")
    return value if issubclass(kind, ATOMS) else Kind(f"a {kind.__name__}")


def _fingerprint(generator_state: Any) -> Any:
    if isinstance(generator_state, list | tuple):
        return hash(tuple(map(_fingerprint, generator_state)))
    has_items = hasattr(generator_state, "tolist")
    return hash(repr(generator_state.tolist() if has_items else generator_state))
