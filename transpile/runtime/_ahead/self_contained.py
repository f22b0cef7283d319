"""Functions that can only compute a result, so that a prologue may call them.

Such a function names nothing through which it could have an effect, and is given only copies and
read-only views. That holds on every path through it, and not only on the one that was traced.
"""

from __future__ import annotations

import builtins
import dis
import enum
import inspect
import itertools
import math
import types
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from transpile.runtime._graph import random_ops
from transpile.runtime._operators.audit import names
from transpile.runtime._private.frames import RUNTIME_PACKAGE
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
""")
_OPERATORS = (
    "torch",
    torch.nn.functional.one_hot.__module__,
    "torch.functional",
    "torch.nn.functional",
)
_IMMUTABLE = (type(None), bool, int, float, str, range, enum.Enum, torch.dtype, torch.device)
_PLAIN_MEMBERS = staticmethod, types.FunctionType, types.MemberDescriptorType
_verdicts = weakref.WeakKeyDictionary[types.CodeType, bool]()


class Unfit(Refusal):
    def __init__(self) -> None:
        super().__init__("the function needs more than copies and read-only views")


def holds_for(function: object) -> bool:
    if not isinstance(function, types.FunctionType) or function.__closure__:
        return False
    code = function.__code__
    if code not in _verdicts:
        _verdicts[code] = False  # for a recursive one
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        _verdicts[code] = all(map(is_immutable, defaults)) and all(
            _is_harmless(inner, function.__globals__) for inner in _with_nested(code)
        )
    return _verdicts[code]


def is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


def _is_harmless(code: types.CodeType, scope: dict[str, Any]) -> bool:
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname in _EFFECTS or (_is_lookup(instruction) and _is_barred(name)):
            return False
        if instruction.opname == "LOAD_GLOBAL":
            path = (one.argval for one in itertools.takewhile(_is_lookup, instructions[at + 1 :]))
            if not (_is_harmless_global(scope[name], path) if name in scope else _is_builtin(name)):
                return False
    return True


def _is_lookup(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _is_barred(name: str) -> bool:
    is_torchs = any(hasattr(owner, name) for owner in (torch, torch.Tensor, torch.nn.functional))
    is_unrepeatable = is_torchs and ("empty" in name or random_ops.is_named_as_draw(name))
    return is_unrepeatable or name.startswith("_") or name in _BARRED


def _is_builtin(name: str) -> bool:
    found = getattr(builtins, name, None)
    return name in _BUILTINS or (isinstance(found, type) and issubclass(found, Exception))


def _is_harmless_global(value: Any, path: Iterator[str]) -> bool:
    while isinstance(value, types.ModuleType):
        if not (name := next(path, None)):
            return False
        if value in (itertools, math) or value.__name__ == RUNTIME_PACKAGE:
            return True
        value = getattr(value, name, Unfit)
    if getattr(value, "__module__", None) in _OPERATORS and not isinstance(value, type):
        name = getattr(value, "__name__", "")
        is_operator = hasattr(torch.ops.aten, name) or name in ("as_tensor", "tensor")
        return is_immutable(value) or (is_operator and not _is_barred(name))
    is_class = value is torch.Tensor or value is torch.Size
    return is_class or is_immutable(value) or holds_for(value)


def shown(value: Any) -> Any:
    """What such a function is given for a Python value from outside it."""
    if is_immutable(value) or holds_for(value):
        return value
    if type(value) in (list, tuple):
        return (
            tuple(map(shown, value)) if type(value) is tuple else _ReadOnlyList(map(shown, value))
        )
    if isinstance(value, types.MethodType) and holds_for(value.__func__):
        return types.MethodType(value.__func__, shown(value.__self__))
    is_object = isinstance(value, torch.nn.Module) or not callable(value)
    if torch.is_tensor(value) or not is_object or not hasattr(value, "__dict__"):
        raise Unfit
    return _ReadOnly(value)


def _unfit(*_: object) -> NoReturn:
    raise Unfit


class _ReadOnlyList(list[Any]):
    append = clear = extend = insert = pop = remove = reverse = sort = _unfit  # type: ignore[assignment]
    __delitem__ = __iadd__ = __imul__ = __setitem__ = _unfit


class _ReadOnly:
    """Shows an object's attributes. Any other use raises, where the object's own might differ."""

    def __init__(self, owner: object) -> None:
        vars(self)["_owner"] = owner

    def __getattr__(self, name: str) -> Any:
        member = inspect.getattr_static(type(self._owner), name, None)
        if isinstance(member, property) and member.fget and holds_for(member.fget):
            return member.fget(self)
        if hasattr(member, "__get__") and not isinstance(member, _PLAIN_MEMBERS):
            raise Unfit
        return shown(getattr(self._owner, name))

    __bool__ = __eq__ = __format__ = __hash__ = __repr__ = _unfit
    __class__ = property(lambda self: type(self._owner))
