"""A function of ours that calls the model.

Dynamo starts there, so all of the model's code can still be swapped when it is first traced.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from transpile.live.breaks import Place
from transpile.runtime._private import conversion

Round = dict[CodeType, set[Place]]
"""The frames that one call compiled, and where they broke."""

_shared: dict[str, CodeType] = {}
"""Dynamo keeps graphs on a code object, so models that are alike, as layers are, get the same."""
_numbers = itertools.count()


@dataclass
class Entry:
    code: CodeType
    call: Callable[..., Any]
    hooks: tuple[int, ...]
    captures: bool = False
    failed_calls: int = 0
    rounds: list[Round] = field(default_factory=list)
    """One for each call that kept a break."""

    def compile_no_more(self) -> None:
        conversion.compile_no_more(self.code)
        for key in [key for key, code in _shared.items() if code is self.code]:
            del _shared[key]


def entry_for(model: Any, circumstances: object, wrap: conversion.Wrap) -> Entry:
    """The guards decide whether a graph fits. `circumstances` holds what they do not look at."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    hooks = [conversion.hooks_of(module) for module in modules]
    likeness = circumstances, _name(model), [_structure(module) for module in modules], hooks
    key = hashlib.sha256(repr(likeness).encode()).hexdigest()
    if key not in _shared:
        # What Dynamo knows of changing shapes is filed under the name.
        name = f"{getattr(model, '__name__', type(model).__name__)}_{next(_numbers)}"
        _shared[key] = entry.__code__.replace(co_name=name)
    entry.__code__ = _shared[key]
    return Entry(entry.__code__, wrap(entry), hooks[0] if hooks else ())


def _name(model: Any) -> object:
    if isinstance(model, functools.partial):
        return _name(model.func)
    if code := getattr(model, "__code__", None):
        return code.co_filename, code.co_firstlineno, model.__qualname__
    return getattr(model, "__qualname__", ""), id(type(model))


def _structure(module: torch.nn.Module) -> object:
    parameters = [p for p in module.parameters(False) if not torch.nn.parameter.is_lazy(p)]
    return id(type(module)), [(p.shape, p.dtype, p.device) for p in parameters]
