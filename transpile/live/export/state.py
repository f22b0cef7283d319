"""The Python state that a model can reach: what a call changes in it, and putting it back."""

from __future__ import annotations

import array
import collections
import functools
import gc
import io
import random
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from transpile.live.export import holders
from transpile.live.export.holders import ATOMS, SEQUENCES, Holder
from transpile.runtime._private import exports, nodes, recording

_MODULE_TABLES = ("_buffers", "_modules", "_parameters")
_PLAIN_OBJECTS = ("Namespace", "SimpleNamespace", "UserDict", "UserList", "_local")
_MEMOIZED = type(functools.cache(print))
_Parts = Iterable[tuple[str, object]]


class Change(NamedTuple):
    holder: Holder
    key: Any

    @property
    def name(self) -> str:
        return self.holder.name_of(self.key)


class State:
    def __init__(self, roots: Mapping[str, object], apart_from: State | None = None) -> None:
        self.holders: list[Holder] = []
        self.tensors: list[tuple[str, torch.Tensor]] = []
        """Each under every name that it has."""
        self._seen: dict[int, object] = dict(apart_from._seen) if apart_from else {}
        self._caches: list[Any] = []
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._add(roots.items())

    def add_globals(self, scope: dict[str, Any], names: Collection[str]) -> None:
        """Adds what a function can reach whose code holds `names`."""
        self._add(self._named("", scope, names, [id(scope)]))

    def keep_values(self) -> None:
        """Export runs on fakes of the parameters and buffers, but on any other tensor itself."""
        tables = (holder for holder in self.holders if _is_module_table(holder))
        skipped = {holder.name_of(key) for holder in tables for key in holder.held}
        for name, tensor in self.tensors:
            if name not in skipped and id(tensor) not in self._copies and _has_bytes(tensor):
                with recording.unrecorded():
                    self._copies[id(tensor)] = tensor, _bytes_of(tensor).clone()

    def reaches(self, value: object) -> bool:
        return id(value) in self._seen

    def changes(self) -> list[Change]:
        return [Change(holder, key) for holder in self.holders for key in holder.changed_keys()]

    def restore(self) -> None:
        for holder in reversed(self.holders):  # of two that overlap, the earlier saw more truly
            holder.restore()
        for tensor, copy in self._copies.values():
            if (now := _bytes_of(tensor)).shape == copy.shape and not torch.equal(now, copy):
                now.copy_(copy)
        for cache in self._caches:
            if any(map(exports.is_fake, _cached_tensors(cache))):
                cache.cache_clear()

    def _add(self, parts: _Parts) -> None:
        waiting = collections.deque(parts)
        while waiting:  # breadth first, so that each thing gets its shortest name
            path, value = waiting.popleft()
            if issubclass(type(value), torch.Tensor):
                self.tensors.append((path, value))  # type: ignore[arg-type]
            if not issubclass(type(value), ATOMS) and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting.extend(self._parts(path, value))

    def _named(
        self, path: str, scope: dict[str, Any], names: Collection[str], entered: list[int]
    ) -> Iterator[tuple[str, object]]:
        is_library = _is_library_name(str(scope.get("__name__")))
        holder = holders.Globals(path, scope, names)
        self.holders += [] if is_library else [holder]
        for name, value in holder.held.items():
            if not issubclass(type(value), types.ModuleType):
                if _random_state_of(owner := _receiver_of(value)):
                    yield path if path and owner is not value else holder.name_of(name), owner
                elif not is_library:
                    yield holder.name_of(name), value
            elif id(vars(value)) not in entered:
                entered.append(id(vars(value)))
                yield from self._named(holder.name_of(name), vars(value), names, entered)

    def _parts(self, path: str, value: Any) -> Iterator[tuple[str, object]]:
        kind = type(value)  # `isinstance` would ask a proxy for its `__class__`
        if issubclass(kind, torch.Tensor):
            parts = self._hold(holders.Attributes(path, value, holders.of_tensor))
            yield from (part for part in parts if part[0] != f"{path}.grad")  # too large to copy
        elif issubclass(kind, type):
            if not _is_library(value):
                yield from self._hold(holders.Attributes(value.__name__, value, holders.of_class))
                yield from (("", base) for base in value.__bases__)
                yield "", vars(value).get("__call__")
        elif issubclass(kind, torch.Generator):
            is_default = value is torch.default_generator
            self.holders.append((holders.DefaultSeed if is_default else holders.Seed)(path, value))
        elif draws := _random_state_of(value):
            self.holders.append(holders.Draws(path, *draws))
        elif not issubclass(kind, types.ModuleType):
            yield from self._contents(path, value)
            yield from _parts_of_callable(path, value)
            self._caches += [value] if kind is _MEMOIZED else []
            if _has_attributes(value):
                yield from self._attributes(path, value)

    def _contents(self, path: str, value: Any) -> _Parts:
        kind, numpy = type(value), sys.modules.get("numpy")
        if issubclass(kind, (tuple, *SEQUENCES)):
            self.holders += [] if issubclass(kind, tuple) else [holders.Items(path, value)]
            return [(f"{path}[{index}]", item) for index, item in enumerate(value)]
        if issubclass(kind, dict):
            return self._hold(holders.OrderedEntries(path, value))
        if kind is types.CellType:
            return self._hold(holders.Cell(path, value))
        is_array = numpy and kind is numpy.ndarray
        if is_array and value.dtype.kind == "O":
            self.holders.append(holders.Objects(path, value))
            return [(f"{path}.flat[{index}]", item) for index, item in enumerate(value.flat)]
        if issubclass(kind, (bytearray, array.array)):
            self.holders.append(holders.Bytes(path, value))
        elif is_array and value.flags.writeable and not value.dtype.hasobject:
            self.holders.append(holders.Array(path, value))
        elif issubclass(kind, Iterator) and _is_library(kind) and not issubclass(kind, io.IOBase):
            self.holders.append(holders.Progress(path, value))
        return ()

    def _attributes(self, path: str, value: Any) -> Iterator[tuple[str, object]]:
        fields = vars(value) if type(value).__dictoffset__ or _is_library(type(value)) else None
        for table in _MODULE_TABLES if fields and isinstance(value, torch.nn.Module) else ():
            self._seen[id(vars(value)[table])] = vars(value)[table]
            if isinstance(vars(value)[table], dict):
                yield from self._hold(holders.Entries(path, vars(value)[table], value))
        if fields is not None:
            yield from self._hold(holders.Entries(path, fields, value))
        if hasattr(type(value), "__slots__"):
            yield from self._hold(holders.Attributes(path, value, holders.in_slots))
        yield "", type(value)

    def _hold(self, holder: Holder) -> _Parts:
        self.holders.append(holder)
        return [(holder.name_of(key), value) for key, value in holder.held.items()]


def _parts_of_callable(path: str, value: Any) -> Iterator[tuple[str, object]]:
    """Not a function's globals, which count only if it runs."""
    kind = type(value)
    if kind in (types.MethodType, classmethod, staticmethod):
        yield from ((path, getattr(value, part, None)) for part in ("__func__", "__self__"))
    elif kind is types.BuiltinMethodType:
        yield path, value.__self__
    elif kind is property:
        yield from ((path, part) for part in (value.fget, value.fset))
    elif kind is functools.partial:
        yield from ((f"{path}.{p}", getattr(value, p)) for p in ("func", "args", "keywords"))
    elif kind is types.FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        if not _is_library_name(str(value.__globals__.get("__name__"))):
            yield from cells
            for part in ("__defaults__", "__kwdefaults__"):
                yield f"{value.__name__}.{part}", getattr(value, part)


def _receiver_of(value: Any) -> object:
    return value.__self__ if type(value) in (types.MethodType, types.BuiltinMethodType) else value


def _random_state_of(owner: Any) -> tuple[Any, Any] | None:
    """How to get and set the state of `owner`, if it is a random generator."""
    kind, numpy = type(owner), sys.modules.get("numpy.random")
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return owner.getstate, owner.setstate
    if numpy and issubclass(kind, numpy.RandomState):
        return functools.partial(owner.get_state, legacy=False), owner.set_state
    if numpy and issubclass(kind, numpy.Generator):
        bits = owner.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    return None


def _has_bytes(tensor: torch.Tensor) -> bool:
    with recording.unrecorded():
        return (
            type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
        )


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _cached_tensors(cache: Any) -> list[torch.Tensor]:
    """`functools` has no way to list a cache's entries, but the garbage collector knows them."""
    return nodes.tensors_in(gc.get_referents(cache))


def _is_module_table(holder: Holder) -> bool:
    fields = vars(holder.owner) if issubclass(type(holder.owner), torch.nn.Module) else {}
    return any(holder.target is fields.get(table) for table in _MODULE_TABLES)


def _has_attributes(value: Any) -> bool:
    kind = type(value)
    if kind is types.FunctionType:
        return not _is_library_name(str(value.__globals__.get("__name__")))
    is_plain = issubclass(kind, torch.nn.Module) or kind.__name__ in _PLAIN_OBJECTS
    return is_plain or not _is_library(kind)


def _is_library(kind: type) -> bool:
    return _is_library_name(str(kind.__module__))


def _is_library_name(module: str) -> bool:
    """Their own state, such as a logger's or a cache of torch's, is not the model's."""
    package = module.partition(".")[0]
    return package in ("torch", "transpile") or package in sys.stdlib_module_names
