"""A recorded call of a model, which can be replayed from a snapshot."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from transpile.live._dynamo import measuring
from transpile.live.state.holders import named_arguments, slots_of
from transpile.live.state.random_generators import RandomState
from transpile.live.state.scopes import PROGRAM
from transpile.live.state.snapshot import Snapshot
from transpile.live.state.tensors import stand_ins
from transpile.live.state.walk import Walk, dict_of

_MOST_LIGHT_ELEMENTS = 4096


class Arguments(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    leaves: dict[str, torch.Tensor]
    """Where the gradients of the tensors among them end."""

    def give_to(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)


class Modes(NamedTuple):
    """The switches that a call is made under."""

    gradients: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def now(cls) -> Modes:
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
        autocast = tuple((device, torch.get_autocast_dtype(device)) for device in devices)
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            for device, dtype in self.autocast:  # A cached cast would keep an earlier run's graph.
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield


class Call:
    """Plain data among the arguments is copied for each run. All else is rolled back."""

    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        earlier: Call | None = None,
    ) -> None:
        self.modes = Modes.now()
        self._model = model
        self._held = [pair for pair in named_arguments(args, kwargs) if not _is_data(pair[1])]
        self.state: Snapshot = self._snapshot(earlier.state if earlier else None)
        self._given = self._copied(args, kwargs)

    def prepare(self) -> Arguments:
        """Rolls back to the state at the call, and gives fresh arguments."""
        self.state.restore()
        for value in self.state.objects.values():
            if issubclass(type(value), torch.nn.Module):
                measuring.drop_own_compiled_call(value)
        return self.arguments()

    def arguments(self) -> Arguments:
        return self._copied(self._given.args, self._given.kwargs)

    def repeated(self) -> Call:
        """The same call, on the model as it is now."""
        again = copy.copy(self)
        again.state = self._snapshot(self.state)
        return again

    def has_changed_objects(self) -> bool:
        """Whether an attribute, item or global is no longer as it was at the call."""
        return any(not isinstance(one.holder, RandomState) for one in self.state.changes())

    def walk(self, arguments: Arguments) -> Walk:
        given = named_arguments(arguments.args, arguments.kwargs)
        return Walk([("model", self._model), *given], PROGRAM)

    def walk_output(self, output: object) -> Walk:
        return Walk([("output", output)], PROGRAM, known=self.state.objects)

    def _snapshot(self, earlier: Snapshot | None) -> Snapshot:
        state = Snapshot([("model", self._model), *self._held], PROGRAM)
        state.save_tensors(state.tensors.values(), earlier)
        state.save_global_generators()
        return state

    def _copied(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        shared = self.state.objects
        found = Walk(named_arguments(args, kwargs), PROGRAM, known=shared)
        # What is in deepcopy's memo is not copied again.
        memo = {key: value for key, value in found.objects.items() if not _is_container(value)}
        memo.update((id(value), value) for value in found.names.values() if id(value) in shared)
        tensors = {
            id(tensor): (name, tensor)
            for name, tensor in reversed(found.tensors.items())
            if id(tensor) in found.objects
        }
        leaves = {}
        copies = stand_ins([tensor for _, tensor in tensors.values()])
        for (name, tensor), (stand_in, leaf) in zip(tensors.values(), copies, strict=True):
            memo[id(tensor)] = stand_in
            if leaf.requires_grad:
                leaves[name] = leaf
        return Arguments(copy.deepcopy(args, memo), copy.deepcopy(dict(kwargs), memo), leaves)


class LightCall(Call):
    """Enough to meet the same guards. It keeps no weights, gradients or large buffers."""

    def _snapshot(self, earlier: Snapshot | None) -> Snapshot:
        seen = earlier.objects if earlier else {}
        weights = {key: one for key, one in seen.items() if type(one) is torch.nn.Parameter}
        state = Snapshot([("model", self._model), *self._held], PROGRAM, known=weights)
        state.objects.update(weights)  # An argument that is one of them must not be copied.
        with measuring.as_plain_tensors():
            small = [one for one in state.tensors.values() if one.numel() <= _MOST_LIGHT_ELEMENTS]
        state.save_tensors((one for one in small if id(one) not in weights), earlier)
        state.save_global_generators()
        return state

    def argument_bytes(self) -> int:
        tensors = Walk(named_arguments(*self._given[:2]), PROGRAM, self.state.objects).tensors
        return sum(one.numel() * one.element_size() for one in tensors.values())


def _is_container(value: object) -> bool:
    if not PROGRAM.opens(value) or callable(value):
        return False
    is_collection = issubclass(type(value), list | tuple | dict | set)
    return is_collection or dict_of(value) is not None or bool(slots_of(type(value)))  # type: ignore[arg-type]


def _is_data(value: object) -> bool:
    """Whether a copy can stand for `value`: it holds no model, and all of it can be copied."""
    found = Walk([("", value)], PROGRAM).objects
    memo = {}
    for key, part in found.items():
        kind = type(part)
        if issubclass(kind, torch.nn.Module | torch.nn.Parameter | torch.Generator):
            return False
        if issubclass(kind, torch.Tensor) or not _is_container(part):
            memo[key] = part
            is_code = callable(part) or issubclass(kind, types.CellType | property | classmethod)
            if PROGRAM.opens(part) and not (issubclass(kind, torch.Tensor) or is_code):
                return False  # It may have state that only a snapshot knows, as an array does.
    try:
        copy.deepcopy(value, memo)
    except Exception:
        return False
    return True
