"""Breadth-first walk over what a call could mutate: attributes, items, closures and globals."""

from __future__ import annotations

import array
import collections
import dis
import functools
import sys
import threading
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch

from transpile.live._dynamo.measuring import MODULE_MEMBERS
from transpile.live.state import holders, random_generators, scopes
from transpile.live.state.holders import ATOMS, Holder, Parts
from transpile.live.state.tensors import gradient_of

_WRAPPED = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
}


class Walk:
    """All that `roots` reach within `scope`, short of the objects whose id is in `known`."""

    def __init__(self, roots: Parts, scope: scopes.Scope, known: Collection[int] = ()) -> None:
        self.objects: dict[int, Any] = {}
        self.names: dict[str, Any] = {}
        """What each attribute and item holds. An object is looked into under its shortest name."""
        self.holders: list[Holder] = []
        self._scope, self._known = scope, known
        self._add(roots)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Each under every name that it has."""
        return {
            n: value for n, value in self.names.items() if issubclass(type(value), torch.Tensor)
        }

    def add_globals(self, namespace: dict[str, Any], code: types.CodeType) -> None:
        self._add(self._globals_of(code, namespace))

    def _add(self, parts: Parts) -> None:
        waiting = collections.deque(parts)
        while waiting:
            path, value = waiting.popleft()
            while self.names.setdefault(path, value) is not value:
                path += "'"  # Two modules have a global of that name.
            if type(value) in ATOMS or id(value) in self.objects or id(value) in self._known:
                continue
            self.objects[id(value)] = value
            waiting.extend(self._parts(path, value))

    def _hold(self, holder: Holder) -> Parts:
        self.holders.append(holder)
        return holder.parts()

    def _parts(self, path: str, value: Any) -> Parts:
        kind = type(value)  # `isinstance` would ask a proxy for its `__class__`
        if issubclass(kind, type):
            if self._owns_class(value):
                yield from self._hold(holders.ClassAttributes(value.__name__, value, value))
                yield from self._classes(*value.__bases__)
        elif not issubclass(kind, types.ModuleType):
            yield from self._contents(path, value)
            if self._scope.opens(value):
                yield from self._attributes(path, value)
            elif issubclass(kind, torch.Tensor):
                yield from self._hold(holders.TensorAttributes(path, value, value))

    def _contents(self, path: str, value: Any) -> Parts:
        kind, numpy = type(value), sys.modules.get("numpy")
        if issubclass(kind, dict):
            return self._hold(holders.Entries(path, value))
        if issubclass(kind, list | collections.deque | set):
            items = self._hold(holders.Items(path, value))
            return items if self._scope.follows_sets or not issubclass(kind, set) else ()
        if issubclass(kind, tuple):
            return holders.indexed(path, value)
        if kind is types.CellType:
            return self._hold(holders.Cell(path, value))
        if issubclass(kind, bytearray | array.array):
            write = functools.partial(value.__setitem__, slice(None))
            return self._hold(holders.Copied(path, value, lambda: value[:], write))
        if numpy and kind is numpy.ndarray:
            if value.flags.writeable:
                write = functools.partial(numpy.copyto, value)
                self._hold(holders.Copied(path, value, value.copy, write))
            return holders.indexed(f"{path}.flat", value.flat) if value.dtype.kind == "O" else ()
        if generator := random_generators.holder_of(path, value):
            return self._hold(generator)
        module = str(kind.__module__)
        is_builtin = scopes.is_library(module) and not scopes.is_shared(module)
        if is_builtin and issubclass(kind, Iterator):
            return self._hold(holders.of_iterator(path, value))
        wrapped = next((names for base, names in _WRAPPED.items() if issubclass(kind, base)), ())
        return [(f"{path}.{name}", getattr(value, name)) for name in wrapped]

    def _attributes(self, path: str, value: Any) -> Parts:
        kind, fields = type(value), dict_of(value)
        if fields is not None:
            for name in MODULE_MEMBERS if issubclass(kind, torch.nn.Module) else ():
                if isinstance(members := fields.get(name), dict):
                    self.objects[id(members)] = members
                    yield from self._hold(holders.Members(path, members, value))
            yield from self._hold(holders.Fields(path, fields, value))
        if holders.slots_of(kind):  # type: ignore[arg-type]
            yield from self._hold(holders.Slots(path, value, value))
        if issubclass(kind, torch.Tensor) and (gradient := gradient_of(value)) is not None:
            yield f"{path}.grad", gradient
        if kind is types.FunctionType:
            yield from self._used_by(value)
        yield from self._classes(kind)

    def _used_by(self, function: types.FunctionType) -> Parts:
        code, namespace = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield from self._hold(holders.Cell(name, cell))
        if self._scope.owns(str(namespace.get("__name__")), code.co_filename):
            for name in ("__defaults__", "__kwdefaults__"):
                yield f"{function.__name__}.{name}", getattr(function, name)
            if self._scope.follows_globals:
                yield from self._globals_of(code, namespace)

    def _globals_of(self, code: types.CodeType, namespace: dict[str, Any]) -> Parts:
        """Of a library's, only random generators count, such as that behind `random.random`."""
        names, attributes = _names_in(code)
        modules = [(holders.Globals("", namespace, names), code.co_filename)]
        for holder, file in modules:
            is_own = self._scope.owns(str(holder.target.get("__name__")), file)
            self.holders += [holder] if is_own else []
            for name, value in holder.parts():
                is_method = type(value) in (types.MethodType, types.BuiltinMethodType)
                if issubclass(type(value), types.ModuleType):
                    inner: Any = vars(value)
                    if not any(inner is other.target for other, _ in modules):
                        modules.append(
                            (holders.Globals(name, inner, attributes), inner.get("__file__"))
                        )
                elif is_method and random_generators.holder_of(name, value.__self__):
                    yield holder.path or name, value.__self__
                elif is_own:
                    yield name, value

    def _classes(self, *kinds: type) -> Parts:
        return [(f"class {kind.__qualname__}", kind) for kind in kinds if self._owns_class(kind)]

    def _owns_class(self, kind: type) -> bool:
        module = sys.modules.get(name := str(kind.__module__))  # It may be loaded from a path.
        return self._scope.owns(name, vars(module).get("__file__") if module else "")


def dict_of(value: object) -> dict[str, Any] | None:
    """Unlike `vars`, runs none of the object's own code."""
    base: Any = threading.local if issubclass(type(value), threading.local) else object
    try:
        found = base.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that `code` and the functions in it use, and those with the attributes."""
    instructions = dis.get_instructions(code)
    global_names = [i.argval for i in instructions if i.opname.endswith(("_GLOBAL", "_NAME"))]
    all_names = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            more = _names_in(inner)
            global_names += more[0]
            all_names += more[1]
    return sorted(set(global_names)), sorted(set(all_names))  # as in the repaired code
