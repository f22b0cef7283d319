"""Walks the objects that a call could change: attributes, items, closures and globals."""

from __future__ import annotations

import collections
import dis
import enum
import functools
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from transpile.live._dynamo.measuring import MODULE_MEMBERS, is_mark
from transpile.live.explain.places import is_installed

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)

_CELL = "the cell of "

# Other threads change such objects, so setting one back would do harm.
_FOREIGN = tuple(
    f"{package}."
    for package in (
        *("_io", "_thread", "asyncio", "concurrent", "logging", "multiprocessing", "queue"),
        *("socket", "subprocess", "threading", "typing", "weakref", "transpile"),
        *("torch._dynamo", "torch._ops", "torch.fx.graph", "torch.fx.node", "torch.utils.data"),
    )
)


class Variable(NamedTuple):
    """A global or a class attribute. The rest of its module or class is none of our business."""

    owner: dict[str, Any] | type
    name: str

    @property
    def namespace(self) -> Mapping[str, Any]:
        return self.owner if isinstance(self.owner, dict) else vars(self.owner)


class Reach:
    """Everything that can be reached from `roots`, short of the objects whose id is in `known`."""

    def __init__(self, roots: Iterable[tuple[str, object]], known: Collection[int] = ()) -> None:
        self.objects: dict[int, Any] = {}
        self.names: dict[str, Any] = {}
        """What each attribute and item holds. An object is looked into under its first name."""
        self.variables: list[Variable] = []
        waiting = collections.deque(roots)
        while waiting:
            name, value = waiting.popleft()
            while self.names.setdefault(name, value) is not value:
                name += "'"  # Two modules have a global of that name.
            if type(value) in PLAIN or id(value) in self.objects or id(value) in known:
                continue
            self.objects[id(value)] = value
            if not is_opaque(value):
                waiting.extend(self._parts(name, value))

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, object]]:
        kind = type(value)  # Not isinstance, which would run a proxy's `__class__`.
        if kind is types.FunctionType:
            yield from self._used_by(value)
        elif kind is types.MethodType:
            yield from (("self", value.__self__), (f"{name}.__func__", value.__func__))
        elif kind is types.CellType:
            yield from ((name.removeprefix(_CELL), content) for content in contents(value))
        elif issubclass(kind, type):
            yield from self._class_parts(value)
        elif issubclass(kind, staticmethod | classmethod):
            yield f"{name}.__func__", value.__func__
        elif issubclass(kind, property):
            yield f"{name}.fget", value.fget
        elif issubclass(kind, functools.partial):
            yield from ((f"{name}.{a}", getattr(value, a)) for a in ("func", "args", "keywords"))
        elif issubclass(kind, dict):
            is_members = name.rpartition(".")[2] in MODULE_MEMBERS
            for index, (key, item) in enumerate(list(dict.items(value))):
                label = repr(key) if isinstance(key, PLAIN + (tuple,)) else f"#{index}"
                yield f"{name.rpartition('.')[0]}.{key}" if is_members else f"{name}[{label}]", item
        elif issubclass(kind, list | tuple | collections.deque):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(list(value)))
        elif issubclass(kind, torch.Tensor) and (gradient := gradient_of(value)) is not None:
            yield f"{name}.grad", gradient
        if not issubclass(kind, type):
            members = {**(attributes(value) or {}), **slots(value)}
            yield from ((f"{name}.{key}", members[key]) for key in members if not is_mark(key))
            if _is_users(kind):
                yield f"class {kind.__qualname__}", kind

    def _used_by(self, function: types.FunctionType) -> Iterator[tuple[str, object]]:
        code, namespace = function.__code__, function.__globals__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        yield from ((_CELL + name, cell) for name, cell in cells)
        if is_installed(code.co_filename) or _is_foreign(namespace.get("__name__")):
            return
        yield f"{function.__name__}.__defaults__", function.__defaults__
        yield f"{function.__name__}.__kwdefaults__", function.__kwdefaults__
        global_names, all_names = _names_in(code)
        for name in global_names:
            yield from self._variable(name, Variable(namespace, name))
            if type(module := namespace.get(name)) is types.ModuleType and _is_users_module(module):
                for member in all_names:
                    yield from self._variable(f"{name}.{member}", Variable(vars(module), member))

    def _class_parts(self, kind: type) -> Iterator[tuple[str, object]]:
        for base in filter(_is_users, kind.__mro__):
            for name, member in list(vars(base).items()):
                is_special = name.startswith("__") and name.endswith("__")
                if not is_special or (callable(member) and name != "__init__"):
                    yield from self._variable(f"{base.__name__}.{name}", Variable(base, name))

    def _variable(self, name: str, variable: Variable) -> Iterator[tuple[str, object]]:
        self.variables.append(variable)
        if variable.name in variable.namespace:
            yield name, variable.namespace[variable.name]


def is_opaque(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):  # also one that is compiled
        return False
    return issubclass(kind, (types.ModuleType, *PLAIN)) or _is_foreign(kind.__module__)


def attributes(value: object) -> dict[str, Any] | None:
    """Unlike `vars`, runs none of the object's own code."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


def slots(value: object) -> dict[str, Any]:
    found = {}
    for name, descriptor in slot_descriptors(type(value)).items():  # type: ignore[arg-type]
        try:
            found[name] = descriptor.__get__(value)
        except AttributeError:  # It is not set.
            continue
    return found


@functools.lru_cache(maxsize=1024)
def slot_descriptors(kind: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # It is empty.
        return []


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def _is_foreign(module_name: object) -> bool:
    return f"{module_name}.".startswith(_FOREIGN)


def _is_users(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is None or _is_users_module(module)  # It may have been loaded from a path.


def _is_users_module(module: types.ModuleType) -> bool:
    file, name = vars(module).get("__file__"), vars(module).get("__name__")
    return name == "__main__" or not (file is None or is_installed(file) or _is_foreign(name))


def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that `code` and the functions in it use, and those with the attributes."""
    instructions = dis.get_instructions(code)
    global_names = [i.argval for i in instructions if i.opname.endswith("_GLOBAL")]
    all_names = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            more = _names_in(inner)
            global_names += more[0]
            all_names += more[1]
    return sorted(set(global_names)), sorted(set(all_names))  # as in the repaired code
