"""Calls into an installed package that run in eager mode, whole, with the graph ending before them.

A framework's logging, metrics and schedulers keep their books in Python. Where such a call holds a
graph break that stays, Dynamo would compile each of its pieces, recompile them as the books change,
and may crash on them.
"""

from __future__ import annotations

import dis
import functools
import itertools
import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from transpile.live import model_work
from transpile.live.breaks import Place
from transpile.live.files import TORCH, is_users_code, package_of

_GROWTH = 2


class Key(NamedTuple):
    site: Place
    callee: Place


@dataclass(frozen=True)
class Call:
    key: Key
    code: CodeType
    variables: Mapping[str, list[Any]]
    """What each of the callee's is or contains."""
    is_statement: bool

    def is_inherited(self) -> bool:
        """Whether the program's class has this method from the package, and it runs no model."""
        owner = next(iter(self.variables.get("self", ())), None)
        modules = (sys.modules.get(kind.__module__) for kind in type(owner).__mro__)
        own, *bases = (package_of(getattr(one, "__file__", "") or "") for one in modules)
        package = package_of(self.key.callee[0])
        is_from_base = own != package and package in bases
        return is_from_base and not model_work.may_call_model(self.code, owner, set())

    def has_no_model_work(self) -> bool:
        objects = self._objects()
        return model_work.are_small(objects) and not model_work.may_run_model(objects)

    def has_optimizer(self) -> bool:
        return model_work.has_optimizer(self._objects())

    def count_elements(self) -> int:
        return model_work.count_elements(self._objects())

    def _objects(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self.variables.values()))


class EagerCalls:
    """Those of one compiled object."""

    def __init__(self) -> None:
        self._keys: dict[Key, float] = {}
        self._idle: dict[CodeType, int] = {}
        """Both give the most elements that the tensors may have, for the verdict to hold."""
        self._methods: set[Place] = set()

    def __bool__(self) -> bool:
        return bool(self._keys)

    def __contains__(self, key: Key | None) -> bool:
        return key in self._keys

    def clear(self) -> None:
        self._keys.clear()
        self._idle.clear()

    def offer(self, call: Call, is_bookkeeping: bool) -> bool:
        """Adds the call unless a compiler could speed it up. Returns whether it has."""
        is_method = call.is_statement or call.key.callee in self._methods
        if is_method and call.is_inherited() and not call.has_optimizer():
            self._methods.add(call.key.callee)
            self._keys[call.key] = math.inf
        elif is_bookkeeping and call.has_no_model_work():
            self._keys[call.key] = _GROWTH * call.count_elements()
        return call.key in self._keys

    def note_idle(self, frame: Any) -> None:
        """It does too little for a graph, with tensors of these sizes."""
        self._idle[frame.f_code] = _GROWTH * _count_elements(frame)

    def is_idle(self, frame: Any) -> bool:
        return frame.f_code in self._idle and _count_elements(frame) <= self._idle[frame.f_code]

    def takes(self, frame: Any, caller: FrameType | None) -> bool:
        """For a frame that Python is about to run, and that no trace may have come to."""
        key = caller and key_of(caller.f_code, caller.f_lineno, frame.f_code)
        if not (caller and key):
            return False
        if (most := self._keys.get(key)) is not None:
            if most == math.inf or _count_elements(frame) <= most:
                return True
            del self._keys[key]
        is_statement = _drops_result(caller.f_code, caller.f_lasti)
        given = {name: _contents(value, set()) for name, value in frame.f_locals.items()}
        parts = itertools.chain.from_iterable(given.values())
        has_tensors = any(isinstance(one, torch.Tensor | torch.nn.Module) for one in parts)
        return self.offer(Call(key, frame.f_code, given, is_statement), has_tensors)


def key_of(caller: CodeType, line: int, callee: CodeType) -> Key | None:
    """None unless the call goes into an installed package, from outside it."""
    file = callee.co_filename
    package = package_of(file)
    if not (package and is_users_code(file)):
        return None
    if package == package_of(caller.co_filename) or caller.co_filename.startswith(TORCH):
        return None
    return Key((caller.co_filename, line), (file, callee.co_firstlineno))


def is_dropped(following: Iterable[Any]) -> bool:
    """Whether these instructions begin by discarding a result."""
    return next((one.opname for one in following), "") == "POP_TOP"


@functools.lru_cache(maxsize=1024)
def _drops_result(code: CodeType, call: int) -> bool:
    return is_dropped(one for one in dis.get_instructions(code) if one.offset > call)


def keeps_state(code: CodeType) -> bool:
    """Whether it is a method that assigns to attributes, other than to set up a new object."""
    is_special = code.co_name.startswith("__") and code.co_name != "__call__"
    is_method = "self" in (*code.co_varnames, *code.co_freevars) and not is_special
    return is_method and any(one.opname == "STORE_ATTR" for one in dis.get_instructions(code))


def _count_elements(frame: Any) -> int:
    return model_work.count_elements(_contents(list(frame.f_locals.values()), set()))


def _contents(value: object, seen: set[int]) -> list[Any]:
    if type(value) not in (dict, list, tuple):
        return [value]
    parts: Any = () if id(value) in seen else value.values() if type(value) is dict else value
    seen.add(id(value))
    return [inner for part in parts for inner in _contents(part, seen)]
