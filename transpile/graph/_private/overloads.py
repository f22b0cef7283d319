"""Operator overloads, and torch's own decompositions of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

if TYPE_CHECKING:
    Overload: TypeAlias = torch._ops.OpOverload[..., Any]
    Packet: TypeAlias = torch._ops.OpOverloadPacket[..., Any]
else:
    Overload = torch._ops.OpOverload
    Packet = torch._ops.OpOverloadPacket


def overloads_of(packet: Packet) -> list[Overload]:
    """Leaves out the overloads that only TorchScript has, such as `add` of two lists."""
    found = [getattr(packet, name) for name in packet.overloads()]
    return [op for op in found if torch._C._dispatch_has_kernel(op.name())] or found


def torch_decompositions(operators: Iterable[Overload]) -> dict[Overload, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    return dict(get_decompositions(list(operators)))  # type: ignore[arg-type]
