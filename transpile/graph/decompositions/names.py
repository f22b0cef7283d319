"""Resolves an operator's name or packet to its overloads."""

from __future__ import annotations

from typing import TypeAlias

import torch

from transpile.graph._private.schemas import Overload, Packet, overloads_of

Key: TypeAlias = Overload | Packet | str


def expand(key: object) -> list[Overload]:
    """The overloads that an overload, a packet, or the name of either stands for."""
    found = _look_up(key) if isinstance(key, str) else key
    if isinstance(found, Overload):
        return [found]
    if isinstance(found, Packet):
        return overloads_of(found)
    raise TypeError(
        "expected an operator, such as torch.ops.aten.gelu.default, torch.ops.aten.gelu "
        f"or 'aten.gelu', not {key!r}"
    )


def _look_up(name: str) -> object:
    parts = name.replace("::", ".", 1).split(".")
    if len(parts) not in (2, 3) or not all(part.isidentifier() for part in parts):
        raise ValueError(f"unknown operator {name!r}: write 'aten.gelu' or 'aten.gelu.default'")
    packet = getattr(getattr(torch.ops, parts[0], None), parts[1], None)
    if not isinstance(packet, Packet):
        raise ValueError(f"unknown operator {name!r}")
    if len(parts) == 2:
        return packet
    if parts[2] not in packet.overloads():
        known = ", ".join(map(str, overloads_of(packet)))
        raise ValueError(f"unknown operator {name!r}: its overloads are {known}")
    return getattr(packet, parts[2])
