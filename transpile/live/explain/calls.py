"""A call of a model, kept so that it can be made again and again from the same state."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from transpile.live._dynamo import measuring
from transpile.live.explain import reach
from transpile.live.explain.reach import Reach
from transpile.live.explain.state import Snapshot
from transpile.live.explain.tensors import stand_ins


class Arguments(NamedTuple):
    values: dict[int | str, Any]
    """By position or keyword."""
    leaves: dict[str, torch.Tensor]
    """Where the gradients of the tensors among them end."""

    def give_to(self, function: Callable[..., Any]) -> Any:
        args, kwargs = self.split()
        return function(*args, **kwargs)

    def split(self) -> tuple[list[Any], dict[str, Any]]:
        return (
            [value for key, value in self.values.items() if isinstance(key, int)],
            {key: value for key, value in self.values.items() if isinstance(key, str)},
        )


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
    """Plain data among the arguments is copied for each run. All else is set back in place."""

    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        earlier: Call | None = None,
    ) -> None:
        self.modes = Modes.now()
        self._model = model
        values: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        self._held = {key: value for key, value in values.items() if not _is_data(value)}
        self.state: Snapshot = Snapshot(self._roots(self._held), earlier.state if earlier else None)
        self._values = self._copied(values).values

    def prepare(self) -> Arguments:
        """Sets everything back to how it was at the call, and gives fresh arguments."""
        self.state.restore()
        for value in self.state.reach.objects.values():
            if issubclass(type(value), torch.nn.Module) and measuring.has_own_compiled_call(value):
                measuring.drop_own_compiled_call(value)
        return self.arguments()

    def arguments(self) -> Arguments:
        return self._copied(self._values)

    def repeated(self) -> Call:
        """The same call, on the model as it is now."""
        again = copy.copy(self)
        again.state = Snapshot(self._roots(self._held), self.state)
        return again

    def reach(self, arguments: Arguments) -> Reach:
        return Reach(self._roots(arguments.values))

    def _roots(self, values: Mapping[int | str, Any]) -> list[tuple[str, object]]:
        return [("model", self._model), *_named(values)]

    def _copied(self, values: Mapping[int | str, Any]) -> Arguments:
        shared = self.state.reach.objects
        found = Reach(_named(values), known=shared)
        # What is in deepcopy's memo is not copied again.
        memo = {key: value for key, value in found.objects.items() if not _is_container(value)}
        memo.update((id(value), value) for value in found.names.values() if id(value) in shared)
        tensors = {
            id(value): (name, value)
            for name, value in reversed(found.names.items())
            if id(value) in found.objects and issubclass(type(value), torch.Tensor)
        }
        leaves = {}
        copies = stand_ins([tensor for _, tensor in tensors.values()])
        for (name, tensor), (stand_in, leaf) in zip(tensors.values(), copies, strict=True):
            memo[id(tensor)] = stand_in
            if leaf.requires_grad:
                leaves[name] = leaf
        return Arguments({k: copy.deepcopy(v, memo) for k, v in values.items()}, leaves)


def _named(values: Mapping[int | str, Any]) -> list[tuple[str, object]]:
    return [(f"args[{k}]" if isinstance(k, int) else k, value) for k, value in values.items()]


def _is_container(value: object) -> bool:
    if reach.is_opaque(value) or callable(value):
        return False
    is_collection = issubclass(type(value), list | tuple | dict | set)
    return is_collection or reach.attributes(value) is not None or bool(reach.slots(value))


def _is_data(value: object) -> bool:
    """Whether a copy can stand for `value`: it holds no model, and all of it can be copied."""
    found = Reach([("", value)]).objects
    memo = {}
    for key, part in found.items():
        kind = type(part)
        if issubclass(kind, torch.nn.Module | torch.nn.Parameter | torch.Generator):
            return False
        if issubclass(kind, torch.Tensor) or not _is_container(part):
            memo[key] = part
            is_code = callable(part) or issubclass(kind, types.CellType | property | classmethod)
            if not (issubclass(kind, torch.Tensor) or is_code or reach.is_opaque(part)):
                return False  # It may have state that only a snapshot knows, as an array does.
    try:
        copy.deepcopy(value, memo)
    except Exception:
        return False
    return True
