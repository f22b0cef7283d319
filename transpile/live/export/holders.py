"""The kinds of thing that code can store into. Each remembers what it held, and can put it back."""

from __future__ import annotations

import array
import collections
import contextlib
import inspect
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from transpile.runtime._private import exports, generators, recording

ABSENT: Any = object()
WHOLE: Any = object()
"""The key of a change that belongs to no one entry, as of a list or of a closure's variable."""

ATOMS = (bool, bytes, complex, float, int, str, type(None), torch.device, torch.dtype, torch.Size)
SEQUENCES = (list, set, collections.deque)
_ODD_SEED = 7_305_194_826_451


class Holder:
    def __init__(self, path: str, target: Any, owner: object = None) -> None:
        """`owner` is the object whose attributes `target` holds, if it holds attributes."""
        self.path, self.target, self.owner = path, target, owner
        self.held = self.contents()

    def contents(self) -> dict[Any, Any]:
        raise NotImplementedError

    def put(self, key: Any, value: Any) -> None:
        raise NotImplementedError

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


class Entries(Holder):
    def contents(self) -> dict[Any, Any]:
        return dict(dict.items(self.target))  # a subclass may run any code in `items`

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            del self.target[key]
        else:
            self.target[key] = value


class OrderedEntries(Entries):
    """Those of a dict that code can iterate over, so that their order is state too."""

    def contents(self) -> dict[Any, Any]:
        return dict(self._base().items(self.target))

    def changed_keys(self) -> list[Any]:
        return super().changed_keys() or ([WHOLE] if self._is_reordered() else [])

    def restore(self) -> None:
        super().restore()
        if self._is_reordered():
            self._base().clear(self.target)
            for key, value in self.held.items():
                self._base().__setitem__(self.target, key, value)

    def _is_reordered(self) -> bool:
        return list(self.contents()) != list(self.held)

    def _base(self) -> Any:
        ordered = collections.OrderedDict
        return ordered if issubclass(type(self.target), ordered) else dict


class Globals(Entries):
    """Those of a module that one function names."""

    def __init__(self, path: str, scope: dict[str, Any], names: Collection[str]) -> None:
        self._names = names
        self.held = {name: scope[name] for name in names if name in scope}
        super().__init__(path, scope, scope)

    def contents(self) -> dict[Any, Any]:
        now = {name: self.target[name] for name in self._names if name in self.target}
        return {k: v for k, v in now.items() if k in self.held or not _is_imported(v)}


def _is_imported(value: object) -> bool:
    return isinstance(value, types.ModuleType | type | types.FunctionType)


class Attributes(Holder):
    """For those that are in no dict of their own: of a class, of a tensor, or in slots."""

    def __init__(self, path: str, target: Any, read: Callable[[Any], dict[str, Any]]) -> None:
        self._read = read
        super().__init__(path, target, target)

    def contents(self) -> dict[Any, Any]:
        return self._read(self.target)

    def put(self, key: Any, value: Any) -> None:
        delattr(self.target, key) if value is ABSENT else setattr(self.target, key, value)


def of_class(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind).items() if not name.startswith("__")}


def of_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    return exports.attributes_of(tensor) | exports.gradient_of(tensor)


def in_slots(owner: object) -> dict[str, Any]:
    found = {}
    for kind in type(owner).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(owner)
    return found


class Cell(Holder):
    def contents(self) -> dict[Any, Any]:
        try:
            return {WHOLE: self.target.cell_contents}
        except ValueError:
            return {}

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            del self.target.cell_contents
        else:
            self.target.cell_contents = value


class _Copied(Holder):
    """Its contents are a fresh copy each time."""

    def restore(self) -> None:
        if self.changed_keys():
            self.put(WHOLE, self.held[WHOLE])


class Items(_Copied):
    def contents(self) -> dict[Any, Any]:
        return {WHOLE: (frozenset if isinstance(self.target, set) else tuple)(self.target)}

    def put(self, key: Any, value: Any) -> None:
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(value)


class Array(_Copied):
    """Of NumPy, with numbers in it."""

    def contents(self) -> dict[Any, Any]:
        return {WHOLE: self.target.tobytes()}

    def put(self, key: Any, value: Any) -> None:
        self.target[...] = type(self.target)(self.target.shape, self.target.dtype, value)


class Objects(_Copied):
    """An array of NumPy with Python objects in it."""

    def contents(self) -> dict[Any, Any]:
        return {WHOLE: tuple(self.target.flat)}

    def put(self, key: Any, value: Any) -> None:
        for at, item in enumerate(value):
            self.target.flat[at] = item


class Bytes(_Copied):
    """A `bytearray` or an `array.array`."""

    def contents(self) -> dict[Any, Any]:
        return {WHOLE: bytes(self.target)}

    def put(self, key: Any, value: Any) -> None:
        is_array = isinstance(self.target, array.array)
        self.target[:] = array.array(self.target.typecode, value) if is_array else value


class Draws(Holder):
    """A random generator of Python or of NumPy."""

    def __init__(self, path: str, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        self._read, self._write, self._first = read, write, read()
        super().__init__(path, None)

    def contents(self) -> dict[Any, Any]:
        return {WHOLE: _frozen(self._read())}

    def restore(self) -> None:
        self._write(self._first)


class Seed(Holder):
    """A generator of torch. Tracing draws nothing from it, so any change is a seeding."""

    def __init__(self, path: str, target: torch.Generator) -> None:
        with recording.unrecorded():
            self._first = target.get_state()
        super().__init__(path, target)

    def contents(self) -> dict[Any, Any]:
        return {WHOLE: self.target.initial_seed()}

    def unsettle(self) -> None:
        """Or else the model could give it the seed that it has, unseen."""
        self.target.manual_seed(_ODD_SEED)
        self.held = self.contents()

    @staticmethod
    def is_lasting(generator: torch.Generator) -> bool:
        """Whether it is unsettled or a default. A program holds it as another Python object."""
        defaults = generators.defaults()
        with recording.unrecorded():
            state = generator.get_state()
            try:
                generator.manual_seed(_ODD_SEED + 1)
                is_default = any(one.initial_seed() == _ODD_SEED + 1 for one in defaults)
            finally:
                generator.set_state(state)
        return is_default or generator.initial_seed() == _ODD_SEED

    def restore(self) -> None:
        self.target.set_state(self._first)


class DefaultSeed(Seed):
    """Keeps its seed, which the model may read. A draw unsettles it, and a seeding undoes that."""

    def contents(self) -> dict[Any, Any]:
        seed = self.target.initial_seed()
        with recording.unrecorded():
            fresh = torch.Generator().manual_seed(seed).get_state()
            return {WHOLE: f"{seed} {torch.equal(self.target.get_state(), fresh)}"}

    def unsettle(self) -> None:
        with recording.unrecorded():
            torch.rand((), generator=self.target, device="cpu")
        self.held = self.contents()


class Progress(_Copied):
    """How far an iterator has got. Only one over a sequence can go back."""

    def contents(self) -> dict[Any, Any]:
        if isinstance(self.target, types.GeneratorType):
            frame = self.target.gi_frame
            position = frame and (frame.f_lasti, inspect.getgeneratorlocals(self.target))
            return {WHOLE: _frozen(position)}
        with warnings.catch_warnings(), contextlib.suppress(TypeError):
            warnings.simplefilter("ignore")  # itertools is losing its support for pickling
            return {WHOLE: _frozen(self.target.__reduce__()[1:])}
        return {WHOLE: repr(self.target)}

    def put(self, key: Any, value: Any) -> None:
        is_index = isinstance(value, tuple) and value and type(value[-1]) is int
        if is_index and hasattr(self.target, "__setstate__"):
            self.target.__setstate__(value[-1])


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return _frozen(list(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(_frozen, value))
    if isinstance(value, Iterator) and not isinstance(value, types.GeneratorType):
        return Progress("", value).held[WHOLE]
    if isinstance(value, range):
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
