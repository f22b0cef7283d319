"""Snapshot of a model's Python state, with rollback in place.

A deep copy would not do: many models cannot be copied, and a function has nothing to copy.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from transpile.live.state.holders import Holder, Parts, are_identical
from transpile.live.state.random_generators import RandomState
from transpile.live.state.scopes import Scope
from transpile.live.state.tensors import SavedTensor
from transpile.live.state.walk import Walk
from transpile.runtime._private import exports, generators, nodes, recording

_MEMOIZED = type(functools.cache(print))


class Change(NamedTuple):
    holder: Holder
    key: Any

    @property
    def name(self) -> str:
        return self.holder.name_of(self.key)


class Snapshot(Walk):
    """Tensors' data and the global random generators are saved on request."""

    def __init__(self, roots: Parts, scope: Scope, known: Collection[int] = ()) -> None:
        super().__init__(roots, scope, known)
        self.saved: dict[int, SavedTensor] = {}
        self._classes_before = [(value, type(value)) for value in self.objects.values()]

    def save_tensors(
        self, tensors: Iterable[torch.Tensor], earlier: Snapshot | None = None
    ) -> None:
        """Unchanged data is shared with `earlier`."""
        with recording.unrecorded():
            for tensor in tensors:
                if (key := id(tensor)) not in self.saved:
                    self.saved[key] = SavedTensor(
                        tensor, earlier.saved.get(key) if earlier else None
                    )

    def save_global_generators(self) -> None:
        self.holders += [RandomState(n, None, *pair) for n, pair in generators.accessors().items()]

    def changes(self) -> list[Change]:
        """Those of Python objects. A write to a tensor is not among them."""
        return [Change(holder, key) for holder in self.holders for key in holder.changed_keys()]

    def is_like(self, earlier: Snapshot) -> bool:
        """Whether the same names hold the same objects, and tensors the same data."""
        return are_identical(self.names.values(), earlier.names.values()) and all(
            saved.data is earlier.saved[key].data for key, saved in self.saved.items()
        )

    def restore(self) -> None:
        for value, kind in self._classes_before:
            if type(value) is not kind:  # A lazy module or parameter changes it on the first call.
                object.__setattr__(value, "__class__", kind)
        for tensor in self.saved.values():
            tensor.restore()
        for holder in reversed(self.holders):  # of two that overlap, the earlier saw more truly
            holder.restore()
        for cache in (value for value in self.objects.values() if type(value) is _MEMOIZED):
            # `functools` cannot list a cache's entries, but the garbage collector knows them.
            if any(map(exports.is_fake, nodes.tensors_in(gc.get_referents(cache)))):
                cache.cache_clear()
