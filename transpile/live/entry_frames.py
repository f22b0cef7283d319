"""The wrapper function that calls the model, and at which Dynamo starts tracing.

So all of the model's code can still be swapped when it is first traced.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, cast

import torch

from transpile.live import swaps
from transpile.live._dynamo import conversion
from transpile.live.breaks import Place
from transpile.runtime._private import releases

Round = dict[CodeType, set[Place]]
"""The frames that one call compiled, and where they broke."""

_ROUNDS = 2
"""A whole model is tried on two calls, since the first may break only to set something up."""
_MOST_SHARED_ROUNDS = 8
_MOST_SIGNATURES = 2
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_numbers = itertools.count()


@dataclass
class _Kind:
    """Dynamo keeps graphs on a code object, so models that are alike, as layers are, share one."""

    code: CodeType
    identified: object
    """Keeps alive the objects whose ids or addresses are in the key."""
    failed_rounds: int = 0
    is_closed: bool = False


_kinds: dict[object, _Kind] = {}


@dataclass
class Entry:
    call: Callable[..., Any]
    code: CodeType
    unguarded: tuple[object, ...] | None
    """What `conversion.unguarded` must give. None if the entry cannot stand for the model."""
    kind: _Kind
    description: object
    """Of the model and its mode. It is the same in another process."""
    hooked_forward: Place | None = None
    """Where the model's `forward` begins, if torch would start there and keep its hooks out."""
    is_new: bool = True
    captures: bool = False
    failed_calls: int = 0
    rounds: list[Round] = field(default_factory=list)
    """One for each call that kept a break."""
    signatures: set[object] = field(default_factory=set)
    """The ways in which it has been given its arguments. Each takes a graph of its own."""

    @property
    def needs_repair(self) -> bool:
        """Whether it holds hooks that torch keeps out, and so is only for a model that breaks."""
        return bool(self.hooked_forward) and len(self.unguarded or ()) > 1

    def meets_many_signatures(self, frame: Any) -> bool:
        """The model's own frame would bind them all to the same variables."""
        self.signatures.add((len(frame.f_locals["args"]), *frame.f_locals["kwargs"]))
        return len(self.signatures) > _MOST_SIGNATURES

    def note_success(self) -> None:
        self.rounds.clear()
        self.kind.failed_rounds = 0

    def note_failure(self, remaining: set[Place]) -> None:
        self.rounds.append({self.code: set(remaining)})
        self.kind.failed_rounds += 1

    def is_hopeless(self) -> bool:
        return len(self.rounds) >= _ROUNDS or self.kind.failed_rounds >= _MOST_SHARED_ROUNDS

    def close(self) -> None:
        """From now on, the model's own frames are compiled."""
        conversion.compile_no_more(self.code)
        self.kind.is_closed |= self.kind.code is self.code
        if not releases.has_graphs(self.code):  # it would only cost each call a frame
            self.unguarded = None


def entry_for(model: Any, options: dict[str, Any], mode: object, wrap: conversion.Wrap) -> Entry:
    def entry(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    function = function_of(model) or cast(FunctionType, entry)
    module = conversion.called_module(model)
    modules = [] if module is None else list(module.modules())
    named = modules[0] if modules else model
    # Dynamo looks up an inlined function's globals by their name, unless they are the entry's too.
    scope = function.__globals__
    identified = swaps.as_defined(function), scope, type(model), type(module)
    structure = tuple(map(_structure, modules))
    key = *map(id, identified), mode, repr(options), structure
    kind = _kinds.setdefault(key, _Kind(entry.__code__, (identified, options), is_closed=True))
    if kind.is_closed and kind.failed_rounds < _MOST_SHARED_ROUNDS:
        # What Dynamo knows of changing shapes is filed under the name.
        name = f"{getattr(named, '__name__', type(named).__name__)}_{next(_numbers)}"
        kind.code, kind.is_closed = entry.__code__.replace(co_name=name), False
    call = wrap(FunctionType(kind.code, scope, closure=entry.__closure__))
    fits = not function.__code__.co_flags & _RUNS_LATER and conversion.may_inline(model, options)
    unguarded = conversion.unguarded(modules[0]) if modules else ()
    code, hooked = function.__code__, None
    if len(unguarded) > 1:
        is_traced = conversion.is_layer_of_torch(modules[0])
        hooked = None if is_traced else (code.co_filename, code.co_firstlineno)
        # A fatal break cannot wait for the next call.
        if not (
            (is_traced or options.get("fullgraph")) and conversion.may_inline_hooks(modules[0])
        ):
            unguarded = unguarded[:1]
    names = code.co_filename, function.__qualname__, type(named).__qualname__
    return Entry(
        call, kind.code, unguarded if fits else None, kind, (names, mode, structure), hooked
    )


def function_of(model: Any) -> FunctionType | None:
    """The one that `torch.compile` would start at."""
    if (module := conversion.called_module(model)) is not None:
        return function_of(module.forward)
    if isinstance(model, functools.partial):
        return function_of(model.func)
    if inspect.ismethod(model):
        return function_of(model.__func__)
    function = model if isinstance(model, FunctionType) else type(model).__call__
    return function if isinstance(function, FunctionType) else None


def _structure(module: torch.nn.Module) -> object:
    """Models that differ in this would only use up each other's limit of graphs."""
    parameters = [p for p in module.parameters(False) if not torch.nn.parameter.is_lazy(p)]
    return type(module).__name__, *((p.shape, p.dtype, p.device) for p in parameters)
