"""Packs 0-d tensors together, so that reading all of them is one host-device sync."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from transpile.runtime._devices import syncs
from transpile.runtime._private import nodes, terms
from transpile.runtime._private.terms import Term

Flags = tuple[bool, ...]
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


class Reader(NamedTuple):
    places: list[int]
    """Of the packed tensors, one for each device."""
    flags: list[int]
    """Where each is among their items."""
    numbers: list[tuple[int, Callable[[int], Any]]]

    def read(self, values: Sequence[Any]) -> tuple[Flags, list[Any]]:
        items = [item for place in self.places for item in values[place].tolist()]
        flags = tuple([bool(items[at]) for at in self.flags])
        return flags, [decode(items[at]) for at, decode in self.numbers]


class Scalars:
    def __init__(self) -> None:
        self._flags: dict[Node, int] = {}
        self._numbers: dict[Node, int] = {}

    def flag_of(self, predicate: Node) -> int:
        """Where a `Reader` puts a boolean among its flags."""
        return self._flags.setdefault(syncs.origin_of(predicate), len(self._flags))

    def number_of(self, carrier: Node) -> int:
        """Where it puts a tensor of one element among its numbers."""
        return self._numbers.setdefault(syncs.origin_of(carrier), len(self._numbers))

    @property
    def sync_count(self) -> bool:
        return any(map(syncs.is_on_accelerator, [*self._flags, *self._numbers]))

    def pack(self, place_of: Callable[[Node], int]) -> Reader:
        """At the graph's insertion point."""
        groups: dict[torch.device, list[Node]] = {}
        for node in {**self._flags, **self._numbers}:
            groups.setdefault(nodes.example(node).device, []).append(node)
        order = {node: at for at, node in enumerate(itertools.chain(*groups.values()))}
        return Reader(
            [place_of(_stacked(list(map(terms.of, group))).node) for group in groups.values()],
            [order[node] for node in self._flags],
            [(order[node], _DECODERS[nodes.example(node).dtype]) for node in self._numbers],
        )


def _stacked(scalars: list[Term]) -> Term:
    scalars = [one.reshape(()) if one.example.dim() else one for one in scalars]
    if any(one.example.dtype != torch.bool for one in scalars):
        scalars = list(map(_as_int64, scalars))
    return torch.stack(scalars)


def _as_int64(scalar: Term) -> Term:
    bits = _BITS.get(scalar.example.dtype)
    return (scalar.detach().view(bits) if bits else scalar).to(torch.int64)


def _reinterpret(integer: str, real: str, bits: int) -> Any:
    return struct.unpack(real, struct.pack(integer, bits))[0]


_DECODERS: dict[torch.dtype, Callable[[int], Any]] = {
    torch.bool: bool,
    torch.int64: int,
    torch.float32: functools.partial(_reinterpret, "i", "f"),
    torch.float64: functools.partial(_reinterpret, "q", "d"),
}
