"""Runs a node again on fake tensors, to see its ATen operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import (
    numpy_method_wrapper,
    numpy_operator_wrapper,
    numpy_to_tensor_wrapper,
)
from torch._higher_order_ops.effects import has_effects
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode

from transpile.runtime._private import logs
from transpile.runtime._private.nodes import READ_DATA, example, faking, invoke, tensors_in

# Functions from these modules do nothing but dispatch operators, so a second run is harmless.
_REPLAYABLE_MODULES = {
    *("_operator", "builtins", "torch", "torch._C._fft", "torch._C._linalg", "torch._C._nn"),
    "torch._refs",
    *("torch._C._special", "torch._tensor", "torch.functional", "torch.nn.functional"),
}
_NUMPY_CALLS = numpy_method_wrapper, numpy_operator_wrapper, numpy_to_tensor_wrapper
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class Call:
    """One operator that a node runs."""

    operator: Callable[..., Any]
    namespace: str
    name: str
    tags: frozenset[torch.Tag]
    is_view: bool
    arguments: dict[str, Any]
    written: list[torch.Tensor]

    @property
    def operands(self) -> list[torch.Tensor]:
        return tensors_in(list(self.arguments.values()))

    @property
    def is_built_in(self) -> bool:
        return self.namespace in ("aten", "prim", "prims")

    @property
    def has_effects(self) -> bool:
        """As the check in `linalg.inv` has."""
        return has_effects(self.operator)


class Replay(NamedTuple):
    calls: list[Call] | None
    """None if the operators cannot be seen."""
    result: Any = None
    """None if the replay had to stop early."""
    results: Sequence[Any] = ()
    """Of each call that ran."""


@functools.cache
def writes_by_schema(name: str) -> bool:
    """Whether the ATen operator of that name writes to an argument other than `out`."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    schemas = packet._schemas.values() if isinstance(packet, OpOverloadPacket) else ()
    return any(one.is_write and not one.is_out for schema in schemas for one in schema.arguments)


def replay_of(node: Node) -> Replay:
    return replay(node.target, *torch.fx.map_arg((node.args, node.kwargs), example))


def replay(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Replay:
    """Runs a call on fake values, without its writes."""
    if not (
        isinstance(target, str | OpOverload | OpOverloadPacket)
        or getattr(target, "__objclass__", None) is torch._C.TensorBase
        or getattr(target, "__module__", None) in _REPLAYABLE_MODULES
        or target is READ_DATA
        or isinstance(target, _NUMPY_CALLS)
    ):
        return Replay(None)
    recorder, result, operands = _Recorder(), None, []
    torch.fx.node.map_aggregate((args, kwargs), lambda value: operands.extend(tensors_in(value)))
    try:
        # The recorder drops a write, but the write has been counted by the time it gets there.
        uncounted = _unsafe_preserve_version_counter(tuple(operands))
        with uncounted, faking(), torch.no_grad(), logs.without_fake_errors(), recorder:
            result = invoke(target, args, kwargs)
    except _EndOfReplay:
        pass
    except Exception:
        # torch's parser of arguments puts its own error in place of ours.
        if not recorder.has_ended:
            return Replay(None)
    return Replay(recorder.calls, result, recorder.results)


class _EndOfReplay(BaseException):
    """Going on would add symbols or assertions to the trace."""


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self.results: list[Any] = []
        self.has_ended = False

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        parameters = op._schema.arguments
        arguments = dict(zip((p.name for p in parameters), args, strict=False)) | (kwargs or {})
        names = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
        if "batch_norm" in op.name() and arguments.get("training"):
            names += ["running_mean", "running_var"]  # some schemas do not admit to this
        written = tensors_in([arguments.get(name) for name in names])
        name = op.overloadpacket.__name__
        self.calls.append(
            Call(op, op.namespace, name, frozenset(op.tags), op.is_view, arguments, written)
        )
        is_in_place = bool(written) and name.endswith("_")
        self.has_ended |= (
            not self.calls[-1].is_built_in
            or (bool(_DATA_DEPENDENT.intersection(op.tags)) and not _is_lookup(name, arguments))
            or (bool(written) and not is_in_place)
        )
        if self.has_ended:
            raise _EndOfReplay
        # The trace makes the write itself.
        given = args[0] if is_in_place and op._schema.returns else None
        self.results.append(given if is_in_place else op(*args, **(kwargs or {})))
        return self.results[-1]


def _is_lookup(name: str, arguments: dict[str, Any]) -> bool:
    """Indexing has a size that depends on data only if an index is a mask."""
    indices = tensors_in(arguments.get("indices"))
    return name == "index" and all(
        index.dtype not in (torch.bool, torch.uint8) for index in indices
    )
