"""A NumPy array shares its tensor's memory, which the constant that stands for it cannot."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from transpile.live.breaks import Place
from transpile.runtime._private import nodes, recorded_nodes, recording
from transpile.runtime._refusal import ExportRefusal

REASON = "a NumPy array or the tensor that shares its memory is written in place"
ADVICE = "copy the array first, as with `.numpy().copy()`"


@dataclass
class _Array:
    place: Place
    memory: set[object]
    address: int
    first: Node
    last: Node | None = None
    """The newest nodes when it was made, and when it was freed."""


class SharedArrays:
    """Those of one trace."""

    def __init__(self) -> None:
        self._arrays: list[_Array] = []

    def standing_for(self, tensor: torch.Tensor, values: Any, place: Place) -> Any:
        array = values.copy()  # so that each view keeps it alive
        array.flags.writeable = False
        start, address = recording.last_node(), array.ctypes.data
        self._arrays.append(noted := _Array(place, {nodes.storage(tensor)}, address, start))
        weakref.finalize(array, lambda: setattr(noted, "last", [*start.graph.nodes][-1]))
        return array

    def check(self) -> None:
        """`torch.from_numpy` gives one more tensor with that memory, and export copies it."""
        for array in self._arrays:
            for node in nodes.after(array.first):
                if array.last and node > array.last:
                    break
                if node.op == "get_attr" and _address_of(node) == array.address:
                    array.memory |= recorded_nodes.memory_of(*node.users)
                written = recorded_nodes.memory_of(*recorded_nodes.written_by(node))
                if array.memory & written and node.target is not torch.ops.aten.detach_.default:
                    raise ExportRefusal(*array.place, REASON, ADVICE)


def _address_of(constant: Node) -> int | None:
    value = recorded_nodes.fetched_by(constant)
    return value.untyped_storage().data_ptr() if type(value) is torch.Tensor else None
