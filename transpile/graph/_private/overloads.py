"""Operator overloads, and torch's own decompositions of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

Overload = OpOverload
Packet = OpOverloadPacket


def overloads_of(packet: Packet) -> list[Overload]:
    """Leaves out the overloads that only TorchScript has, such as `add` of two lists."""
    found = [getattr(packet, name) for name in packet.overloads()]
    return [op for op in found if torch._C._dispatch_has_kernel(op.name())] or found


def torch_decompositions(operators: Iterable[Overload]) -> dict[Overload, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    return dict(get_decompositions(list(operators)))  # type: ignore[arg-type]
