"""Remembers objects as they are, and sets them back in place.

A deep copy would not do: many models cannot be copied, and a function has nothing to copy.
"""

from __future__ import annotations

import collections
import functools
import operator
import random
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from transpile.live.explain import reach
from transpile.live.explain.reach import Reach, Variable
from transpile.live.explain.tensors import SavedTensor
from transpile.runtime._private import generators

_Undo = Callable[[], object]


class Snapshot:
    """All that `roots` reach, and the global random generators.

    It shares the data of unchanged tensors with `earlier`.
    """

    def __init__(self, roots: Iterable[tuple[str, object]], earlier: Snapshot | None) -> None:
        self.reach = Reach(roots)
        self.tensors: dict[int, SavedTensor] = {}
        self._undo = [_variable(variable) for variable in self.reach.variables]
        for key, value in self.reach.objects.items():
            if issubclass(type(value), torch.Tensor):
                self.tensors[key] = SavedTensor(
                    value, earlier.tensors.get(key) if earlier else None
                )
            if not reach.is_opaque(value):
                self._undo += _undoing(value)
        self._undo += [tensor.restore for tensor in self.tensors.values()]
        self._undo += [
            functools.partial(put, get()) for get, put in generators.accessors().values()
        ]

    def is_like(self, earlier: Snapshot) -> bool:
        """Whether the same names hold the same objects, and tensors the same data."""
        return _same(self.reach.names.values(), earlier.reach.names.values()) and all(
            saved.data is earlier.tensors[key].data for key, saved in self.tensors.items()
        )

    def restore(self) -> None:
        for undo in self._undo:
            undo()


def _undoing(value: Any) -> Iterator[_Undo]:
    kind: type = type(value)
    numpy = sys.modules.get("numpy")
    if issubclass(kind, type):
        return
    yield functools.partial(_set_class, value, kind)
    if (attributes := reach.attributes(value)) is not None:
        yield _items(attributes, dict)
    if reach.slot_descriptors(kind):  # type: ignore[arg-type]
        yield _slots(value)
    for base in (collections.OrderedDict, dict):
        if issubclass(kind, base):
            yield _items(value, base)
            return
    for collection, fill in ((list, "extend"), (collections.deque, "extend"), (set, "update")):
        if issubclass(kind, collection):
            yield _members(value, collection, getattr(collection, fill))
    if kind is types.CellType:
        yield _cell(value)
    elif kind is bytearray:
        yield functools.partial(value.__setitem__, slice(None), bytes(value))
    elif issubclass(kind, torch.Generator):
        yield functools.partial(value.set_state, value.get_state())
    elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        yield functools.partial(value.setstate, value.getstate())
    elif numpy and issubclass(kind, numpy.random.RandomState):
        yield functools.partial(value.set_state, value.get_state(legacy=False))
    elif numpy and issubclass(kind, numpy.random.Generator):
        yield functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif numpy and kind is numpy.ndarray and value.flags.writeable:
        yield functools.partial(numpy.copyto, value, value.copy())


def _set_class(value: object, kind: type) -> None:
    """A lazy module and its parameters change their class on the first call."""
    if type(value) is not kind:
        object.__setattr__(value, "__class__", kind)


def _same(now: Collection[object], saved: Collection[object]) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now, saved))


def _items(value: Any, base: Any) -> _Undo:
    """Goes through `base`, since a subclass may forbid or record changes."""
    keys, items = list(base.keys(value)), list(base.values(value))

    def undo() -> None:
        if not (_same(base.keys(value), keys) and _same(base.values(value), items)):
            base.clear(value)
            for key, item in zip(keys, items, strict=True):
                base.__setitem__(value, key, item)

    return undo


def _members(value: Any, base: Any, fill: Callable[[Any, list[Any]], object]) -> _Undo:
    members = list(value)

    def undo() -> None:
        if not _same(value, members):
            base.clear(value)
            fill(value, members)

    return undo


def _slots(value: object) -> _Undo:
    saved = reach.slots(value)

    def undo() -> None:
        descriptors = reach.slot_descriptors(type(value))  # type: ignore[arg-type]
        for name in reach.slots(value).keys() - saved.keys():
            descriptors[name].__delete__(value)
        for name, member in saved.items():
            descriptors[name].__set__(value, member)

    return undo


def _cell(cell: types.CellType) -> _Undo:
    saved = reach.contents(cell)

    def undo() -> None:
        if saved:
            cell.cell_contents = saved[0]
        elif reach.contents(cell):
            del cell.cell_contents

    return undo


def _variable(variable: Variable) -> _Undo:
    owner, name = variable

    def current() -> list[object]:
        return [variable.namespace[name]] if name in variable.namespace else []

    saved = current()
    put: Callable[..., None] = operator.setitem if isinstance(owner, dict) else setattr
    remove: Callable[..., None] = operator.delitem if isinstance(owner, dict) else delattr

    def undo() -> None:
        if not _same(current(), saved):
            (put if saved else remove)(owner, name, *saved)

    return undo
