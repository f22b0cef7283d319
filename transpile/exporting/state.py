"""The Python state that a model can reach: what a call changes in it, and putting it back."""

from __future__ import annotations

import collections
import dataclasses
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

ABSENT: Any = object()
WHOLE: Any = object()
"""The key of a change to a list, a set or a closure's variable."""

_ATOMS = (bool, bytes, complex, float, int, str, type(None), torch.device, torch.dtype, torch.Size)
_SEQUENCES = (list, set, collections.deque)
_MODULE_TABLES = ("_buffers", "_modules", "_parameters")
_PLAIN_OBJECTS = ("Namespace", "SimpleNamespace", "partial")


@dataclasses.dataclass(frozen=True, eq=False)
class Holder:
    """Something that code can store into, with what it held."""

    path: str
    target: Any
    """A dict, a sequence, a cell or a class."""
    owner: object = None
    """The object whose attributes `target` holds."""
    keys: frozenset[str] | None = None
    """Of a module's globals, those that the model's code names."""
    held: dict[Any, Any] = dataclasses.field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.held.update(self.contents())

    def contents(self) -> dict[Any, Any]:
        target = self.target
        if isinstance(target, type):
            return {key: value for key, value in vars(target).items() if not key.startswith("__")}
        if isinstance(target, types.CellType):
            return {} if target == types.CellType() else {WHOLE: target.cell_contents}
        if isinstance(target, _SEQUENCES):
            return {WHOLE: frozenset(target) if isinstance(target, set) else tuple(target)}
        return {k: v for k, v in target.items() if self.keys is None or k in self.keys}

    def changed_keys(self) -> list[Any]:
        now = self.contents()
        keys = self.held | now
        return [k for k in keys if not _is_same(self.held.get(k, ABSENT), now.get(k, ABSENT))]

    def name_of(self, key: Any) -> str:
        if key is WHOLE:
            return self.path
        return f"{self.path}[{key!r}]" if self.owner is None else f"{self.path}.{key}".lstrip(".")

    def restore(self) -> None:
        target = self.target
        for key in self.changed_keys():
            old = self.held.get(key, ABSENT)
            if isinstance(target, _SEQUENCES):
                target.clear()
                (target.update if isinstance(target, set) else target.extend)(old)
            elif isinstance(target, type | types.CellType):
                name = "cell_contents" if key is WHOLE else key
                delattr(target, name) if old is ABSENT else setattr(target, name, old)
            elif old is ABSENT:
                del target[key]
            else:
                target[key] = old


class Change(NamedTuple):
    holder: Holder
    key: Any

    @property
    def name(self) -> str:
        return self.holder.name_of(self.key)


class State:
    def __init__(self, roots: Mapping[str, object]) -> None:
        self.holders: list[Holder] = []
        self.tensors: list[tuple[str, torch.Tensor]] = []
        """Each under every name that it has."""
        self._seen: dict[int, object] = {}
        waiting = collections.deque(roots.items())
        while waiting:  # breadth first, so that each thing gets its shortest name
            path, value = waiting.popleft()
            if isinstance(value, torch.Tensor):
                self.tensors.append((path, value))
            elif not isinstance(value, _ATOMS) and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting.extend(self._parts(path, value))

    def reaches(self, value: object) -> bool:
        return id(value) in self._seen

    def changes(self) -> list[Change]:
        return [Change(holder, key) for holder in self.holders for key in holder.changed_keys()]

    def restore(self) -> None:
        for holder in self.holders:
            holder.restore()

    def _parts(self, path: str, value: Any) -> Iterator[tuple[str, object]]:
        if isinstance(value, (tuple, *_SEQUENCES)):
            self.holders += [] if isinstance(value, tuple) else [Holder(path, value)]
            yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
        elif isinstance(value, dict | types.CellType):
            yield from self._hold(Holder(path, value))
        elif isinstance(value, types.MethodType | classmethod | staticmethod):
            yield path, value.__func__
            yield path, getattr(value, "__self__", None)
        elif isinstance(value, types.FunctionType):
            yield from self._parts_of_function(value)
        elif isinstance(value, type):
            if not _is_library(value):
                yield from self._hold(Holder(value.__name__, value, value))
                yield from (("", base) for base in value.__bases__)
                yield "", vars(value).get("__call__")
        elif _has_attributes(value):
            for table in _MODULE_TABLES if isinstance(value, torch.nn.Module) else ():
                self._seen[id(vars(value)[table])] = vars(value)[table]
                if isinstance(vars(value)[table], dict):
                    yield from self._hold(Holder(path, vars(value)[table], value))
            yield from self._hold(Holder(path, vars(value), value))
            yield "", type(value)

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[tuple[str, object]]:
        yield from zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope = function.__globals__
        if not _is_library_name(str(scope.get("__name__"))):
            holder = Holder("", scope, function, frozenset(_names_in(function.__code__)))
            # What other modules define is theirs, such as a registry that fills itself on demand.
            for name, value in self._hold(holder):
                home = getattr(value if callable(value) else type(value), "__module__", "")
                if home in (scope.get("__name__"), "builtins", "collections", "types", "torch"):
                    yield name, value

    def _hold(self, holder: Holder) -> Iterable[tuple[str, object]]:
        self.holders.append(holder)
        return [(holder.name_of(key), value) for key, value in holder.held.items()]


def _names_in(code: types.CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names_in, nested))


def _has_attributes(value: object) -> bool:
    kind = type(value)
    is_plain = isinstance(value, torch.nn.Module) or kind.__name__ in _PLAIN_OBJECTS
    is_own = is_plain or not (_is_library(kind) or isinstance(value, types.ModuleType))
    return is_own and isinstance(getattr(value, "__dict__", None), dict)


def _is_library(kind: type) -> bool:
    return _is_library_name(str(kind.__module__))


def _is_library_name(module: str) -> bool:
    package = module.partition(".")[0]
    return package in ("torch", "transpile") or package in sys.stdlib_module_names


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) in (tuple, list):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return isinstance(old, (frozenset, *_ATOMS)) and bool(old == new)
