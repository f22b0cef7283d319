"""Functions that can only compute and draw on the host, so that a prologue may call them.

Such a function names nothing through which it could have an effect, and is given only copies and
read-only views. That holds on every path through it, and not only on the one that was traced.
"""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import inspect
import itertools
import math
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from transpile.runtime._ahead import host_libraries
from transpile.runtime._graph import random_ops
from transpile.runtime._operators.audit import names
from transpile.runtime._private.frames import RUNTIME_PACKAGE
from transpile.runtime._prologue.draws import Draws, is_generator
from transpile.runtime._refusal import Refusal

_BUILTINS = names("""
    abs all any bool dict divmod enumerate filter float frozenset int isinstance iter len list map
    max min next pow range reversed round set slice sorted str sum tuple zip
""")
_EFFECTS = names("""
    DELETE_ATTR DELETE_GLOBAL IMPORT_NAME PUSH_EXC_INFO SETUP_FINALLY SETUP_WITH STORE_ATTR
    STORE_GLOBAL
""")
_BARRED = names("""
    backward data defer from_file grad late register_hook set_ share_memory_ storage untyped_storage
    bit_generator ctypes dump seed setflags spawn tofile
""")
_OPERATORS = (
    "torch",
    torch.nn.functional.one_hot.__module__,
    "torch.functional",
    "torch.nn.functional",
)
_IMMUTABLE = (type(None), bool, int, float, str, range, enum.Enum, torch.dtype, torch.device)
_PLAIN_MEMBERS = staticmethod, types.FunctionType, types.MemberDescriptorType


@dataclass
class _Named:
    """What a function names, also through other functions."""

    has_library: bool = False
    drawing: list[tuple[str, ...]] = field(default_factory=list)
    """The dotted names that lead to a generator. A program may bind them anew."""


_verdicts = weakref.WeakKeyDictionary[types.CodeType, _Named | None]()


class Unfit(Refusal):
    def __init__(self) -> None:
        super().__init__("the function needs more than copies and read-only views")


def holds_for(function: object) -> bool:
    if not isinstance(function, types.FunctionType) or function.__closure__:
        return False
    code = function.__code__
    if code not in _verdicts:
        _verdicts[code], named = None, _Named()  # None for a recursive one
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if all(map(is_immutable, defaults)) and all(
            _is_harmless(inner, function.__globals__, named) for inner in _with_nested(code)
        ):
            _verdicts[code] = named
    return _verdicts[code] is not None


def names_library(code: types.CodeType) -> bool:
    """Whether it is that of such a function, and calls NumPy, SciPy or `random`."""
    return bool((named := _verdicts.get(code)) and named.has_library)


def generators_of(value: Any) -> Iterator[Any]:
    """Those from which such a function, or a library's, may draw without being given them."""
    if not holds_for(value) or host_libraries.is_harmless(value):
        yield from filter(None, [host_libraries.generator_of(value)])
        return
    for name, *rest in (_verdicts[value.__code__] or _Named()).drawing:
        yield from generators_of(functools.reduce(getattr, rest, value.__globals__[name]))


def is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def is_type(value: object) -> bool:
    """One that may be given as a dtype."""
    is_builtin = any(value is kind for kind in (bool, float, int))
    return is_builtin or (isinstance(value, type) and host_libraries.is_harmless(value))


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


def _is_harmless(code: types.CodeType, scope: dict[str, Any], named: _Named) -> bool:
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname in _EFFECTS or (_is_lookup(instruction) and _is_barred(name)):
            return False
        if instruction.opname == "LOAD_GLOBAL":
            rest = (one.argval for one in itertools.takewhile(_is_lookup, instructions[at + 1 :]))
            if not (
                _is_harmless_global(scope[name], [name], rest, named)
                if name in scope
                else _is_builtin(name)
            ):
                return False
    return True


def _is_lookup(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _is_barred(name: str) -> bool:
    is_unrepeatable = hasattr(torch.Tensor, name) and _is_unrepeatable(name)
    return is_unrepeatable or name.startswith("_") or name in _BARRED


def _is_unrepeatable(name: str) -> bool:
    return "empty" in name or random_ops.is_named_as_draw(name)


def _is_builtin(name: str) -> bool:
    found = getattr(builtins, name, None)
    return name in _BUILTINS or (isinstance(found, type) and issubclass(found, Exception))


def _is_harmless_global(value: Any, path: list[str], rest: Iterator[str], named: _Named) -> bool:
    while isinstance(value, types.ModuleType):
        if not (name := next(rest, None)):
            return False
        if value in (itertools, math) or value.__name__ == RUNTIME_PACKAGE:
            return True
        value, path = getattr(value, name, Unfit), [*path, name]
    if getattr(value, "__module__", None) in _OPERATORS and not isinstance(value, type):
        name = getattr(value, "__name__", "")
        is_operator = hasattr(torch.ops.aten, name) or name in ("as_tensor", "from_numpy", "tensor")
        return is_immutable(value) or (
            is_operator and not (_is_barred(name) or _is_unrepeatable(name))
        )
    if value is torch.Tensor or value is torch.Size or is_immutable(value):
        return True
    is_library = is_generator(value) or host_libraries.is_harmless(value)
    if not (is_library or holds_for(value)):
        return False
    named.has_library |= is_library or names_library(value.__code__)
    if any(generators_of(value)):
        named.drawing.append(tuple(path))
    return True


def shown(draws: Draws | None, value: Any) -> Any:
    """What such a function is given for a Python value from outside it."""
    if is_immutable(value) or is_type(value) or type(value) is torch.Size:
        return value
    if type(value) in (list, tuple):
        items = (shown(draws, item) for item in value)
        return tuple(items) if type(value) is tuple else _ReadOnlyList(items)
    if is_generator(value) or holds_for(value) or host_libraries.is_harmless(value):
        for generator in generators_of(value):
            draws.use(generator) if draws else _unfit()
        return value
    if host_libraries.is_array(value) and not value.dtype.hasobject:
        view = value.view()
        view.setflags(write=False)
        return view
    if isinstance(value, types.MethodType) and holds_for(value.__func__):
        return types.MethodType(shown(draws, value.__func__), shown(draws, value.__self__))
    is_object = isinstance(value, torch.nn.Module) or not callable(value)
    if torch.is_tensor(value) or not is_object or not hasattr(value, "__dict__"):
        raise Unfit
    return _ReadOnly(draws, value)


def _unfit(*_: object) -> NoReturn:
    raise Unfit


class _ReadOnlyList(list[Any]):
    append = clear = extend = insert = pop = remove = reverse = sort = _unfit  # type: ignore[assignment]
    __delitem__ = __iadd__ = __imul__ = __setitem__ = _unfit


class _ReadOnly:
    """Shows an object's attributes. Any other use raises, where the object's own might differ."""

    def __init__(self, draws: Draws | None, owner: object) -> None:
        self._draws, self._owner = draws, owner

    def __getattr__(self, name: str) -> Any:
        member = inspect.getattr_static(type(self._owner), name, None)
        if isinstance(member, property) and member.fget and holds_for(member.fget):
            return shown(self._draws, member.fget)(self)
        if hasattr(member, "__get__") and not isinstance(member, _PLAIN_MEMBERS):
            raise Unfit
        return shown(self._draws, getattr(self._owner, name))

    __bool__ = __eq__ = __format__ = __hash__ = __repr__ = _unfit
    __class__ = property(lambda self: type(self._owner))
