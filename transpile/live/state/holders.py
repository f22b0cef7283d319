"""The containers that code can mutate. Each remembers its contents, and can restore them."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import inspect
import operator
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from transpile.live._dynamo.measuring import is_mark
from transpile.runtime._private import exports

Parts = Iterable[tuple[str, Any]]
"""Values with their names, such as `self.cache[3]`."""

ABSENT: Any = object()
WHOLE: Any = object()
"""The key of a change that belongs to no one entry, as of a list or of an array."""
ATOMS = (
    *(bool, bytes, complex, float, int, str, type(None), enum.Enum),
    *(torch.device, torch.dtype, torch.Size),
)


class Holder:
    def __init__(self, path: str, target: Any, owner: object = None) -> None:
        """`owner` is the object whose attributes `target` holds, if it holds attributes."""
        self.path, self.target, self.owner = path, target, owner
        self.held = self.contents()

    def contents(self) -> dict[Any, Any]:
        raise NotImplementedError

    def put(self, key: Any, value: Any) -> None:
        delattr(self.target, key) if value is ABSENT else setattr(self.target, key, value)

    def parts(self) -> Parts:
        return [(self.name_of(key), value) for key, value in self.held.items() if not is_mark(key)]

    def changed_keys(self) -> list[Any]:
        now = self.contents()
        keys = self.held | now
        return [k for k in keys if not _is_same(self.held.get(k, ABSENT), now.get(k, ABSENT))]

    def restore(self) -> None:
        """An equal value will not do: export itself leaves copies of the model's lists behind."""
        now = self.contents()
        for key in self.held | now:
            if (old := self.held.get(key, ABSENT)) is not now.get(key, ABSENT):
                self.put(key, old)

    def name_of(self, key: Any) -> str:
        if key is WHOLE:
            return self.path
        return f"{self.path}[{key!r}]" if self.owner is None else f"{self.path}.{key}".lstrip(".")


class Fields(Holder):
    """An object's `__dict__`. It goes through the base class, as a subclass may run any code."""

    def contents(self) -> dict[Any, Any]:
        return dict(self._base().items(self.target))

    def restore(self) -> None:
        base, now, held = self._base(), self.contents(), self.held
        if not (are_identical(now, held) and are_identical(now.values(), held.values())):
            base.clear(self.target)
            for key, value in held.items():
                base.__setitem__(self.target, key, value)

    def _base(self) -> Any:
        ordered = collections.OrderedDict
        return ordered if issubclass(type(self.target), ordered) else dict


class Members(Fields):
    """A module's parameters, buffers or submodules."""


class Entries(Fields):
    """A dict that code can iterate over, so that its order is state too."""

    def parts(self) -> Parts:
        for index, (key, value) in enumerate(self.held.items()):
            has_text = issubclass(type(key), (tuple, *ATOMS))
            yield self.name_of(key) if has_text else f"{self.path}[#{index}]", value

    def changed_keys(self) -> list[Any]:
        is_in_order = _is_same(list(self.held), list(self.contents()))
        return super().changed_keys() or ([] if is_in_order else [WHOLE])


class Globals(Holder):
    """Those of a module that one function names. An import is no change."""

    def __init__(self, path: str, namespace: dict[str, Any], names: Collection[str]) -> None:
        self._names = names
        self.held = {name: namespace[name] for name in names if name in namespace}
        super().__init__(path, namespace, namespace)

    def contents(self) -> dict[Any, Any]:
        now = {name: self.target[name] for name in self._names if name in self.target}
        imported = types.ModuleType, type, types.FunctionType
        return {k: v for k, v in now.items() if k in self.held or not isinstance(v, imported)}

    def put(self, key: Any, value: Any) -> None:
        self.target.pop(key) if value is ABSENT else self.target.update({key: value})


class ClassAttributes(Holder):
    def contents(self) -> dict[Any, Any]:
        return {
            name: member
            for name, member in vars(self.target).items()
            if not name.startswith("__") or (callable(member) and name != "__init__")
        }


class TensorAttributes(Holder):
    """Those that a model may set, also on a fake tensor."""

    def contents(self) -> dict[Any, Any]:
        return exports.attributes_of(self.target) | exports.gradient_of(self.target)

    def parts(self) -> Parts:
        """A gradient is too large to copy."""
        return [(self.name_of(key), value) for key, value in self.held.items() if key != "grad"]


class Slots(Holder):
    def contents(self) -> dict[Any, Any]:
        found = {}
        for name, slot in slots_of(type(self.target)).items():  # type: ignore[arg-type]
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(self.target)
        return found

    def put(self, key: Any, value: Any) -> None:
        slot = slots_of(type(self.target))[key]  # type: ignore[arg-type]
        slot.__delete__(self.target) if value is ABSENT else slot.__set__(self.target, value)


@functools.lru_cache(maxsize=1024)
def slots_of(kind: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


class Cell(Holder):
    def contents(self) -> dict[Any, Any]:
        try:
            return {WHOLE: self.target.cell_contents}
        except ValueError:  # It is empty.
            return {}

    def put(self, key: Any, value: Any) -> None:
        super().put("cell_contents", value)


class Items(Holder):
    """A list, a deque or a set."""

    def contents(self) -> dict[Any, Any]:
        return {WHOLE: (frozenset if isinstance(self.target, set) else tuple)(self.target)}

    def parts(self) -> Parts:
        return indexed(self.path, self.target)

    def restore(self) -> None:
        base: Any = next(b for b in (set, list, collections.deque) if isinstance(self.target, b))
        if not are_identical(self.contents()[WHOLE], self.held[WHOLE]):
            base.clear(self.target)
            (set.update if base is set else base.extend)(self.target, self.held[WHOLE])


class Copied(Holder):
    """State with no Python objects in it, which `read` copies and `write` puts back."""

    def __init__(self, path: str, target: Any, read: Callable[[], Any], write: Any) -> None:
        self._read, self._write = read, write
        super().__init__(path, target)

    def contents(self) -> dict[Any, Any]:
        return {WHOLE: self._read()}

    def parts(self) -> Parts:
        return ()

    def changed_keys(self) -> list[Any]:
        return [] if _is_same(_frozen(self.held[WHOLE]), _frozen(self._read())) else [WHOLE]

    def restore(self) -> None:
        if self.changed_keys():
            self._write(self.held[WHOLE])


def of_iterator(path: str, iterator: Any) -> Copied:
    """Only one over a sequence can go back."""

    def rewind(position: Any) -> None:
        is_index = isinstance(position, tuple) and position and type(position[-1]) is int
        if is_index and hasattr(iterator, "__setstate__"):
            iterator.__setstate__(position[-1])

    return Copied(path, iterator, functools.partial(_position, iterator), rewind)


def indexed(path: str, items: Iterable[object]) -> Parts:
    return [(f"{path}[{index}]", item) for index, item in enumerate(items)]


def named_arguments(args: Iterable[object], kwargs: Mapping[str, object]) -> Parts:
    return [*indexed("args", args), *kwargs.items()]


def are_identical(first: Collection[object], second: Collection[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _position(iterator: Any) -> Any:
    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        return _frozen(frame and (frame.f_lasti, inspect.getgeneratorlocals(iterator)))
    with warnings.catch_warnings(), contextlib.suppress(TypeError, NotImplementedError):
        warnings.simplefilter("ignore")  # itertools is losing its support for pickling
        return _frozen(iterator.__reduce__()[1:])
    return repr(iterator)


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return _frozen(list(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(_frozen, value))
    if isinstance(value, Iterator) and not isinstance(value, types.GeneratorType):
        return _position(value)
    if isinstance(value, range | bytearray):
        return repr(value)
    return value.tobytes() if hasattr(type(value), "tobytes") else value


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is dict:
        return _is_same(list(old.items()), list(new.items()))
    if type(old) in (tuple, list):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if type(old) in (float, complex):  # as text, 0.0 differs from -0.0 and NaN equals itself
        return repr(old) == repr(new)
    return isinstance(old, (frozenset, types.MethodType, *ATOMS)) and bool(old == new)
