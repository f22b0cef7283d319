"""Monkey-patches `torch.compile` while a script runs, and records each model's first calls."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

import transpile
from transpile.hook import torch_patch
from transpile.hook.loader import checked_opt_ins
from transpile.live._dynamo import conversion, measuring
from transpile.live.explain.call_sequence import calls_to_pass_limit
from transpile.live.explain.calls import Call, LightCall, Modes
from transpile.runtime._private.frames import never_compiled_alone

MOST_MODELS = 64
_MOST_KINDS_OF_CALL = 4
_MOST_LIGHT_BYTES = 256 * 2**20


@dataclass
class Subject:
    """A model, with the options that it was compiled with and the calls that it got."""

    model: Callable[..., Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    enable: Sequence[str] = ()
    calls: list[Call] = field(default_factory=list)
    sequence: list[Call] = field(default_factory=list)
    """`calls` among the later ones that only show recompilations, in the script's order."""
    kinds: list[Hashable] = field(default_factory=list)
    """Of each call in `sequence`."""


class Recorder:
    """Calls `stop` in place of a model after `patience` calls in a row that it has no use for."""

    def __init__(
        self, calls_of_a_kind: int, patience: int, stop: Callable[[], None], has_light_calls: bool
    ) -> None:
        self.compiled: dict[Hashable, Subject] = {}
        self.outermost: dict[Hashable, Subject] = {}
        """Modules that the script calls, as long as it has compiled nothing."""
        self.has_left_out = False
        self.uses_torch_compile = False
        """Whether the script, or a framework, compiles something that would not be repaired."""
        self._calls_of_a_kind, self._patience, self._stop = calls_of_a_kind, patience, stop
        self._idle_calls = 0
        self._light_bytes_left = _MOST_LIGHT_BYTES if has_light_calls else 0
        self._latest: Call | None = None
        self._lock, self._thread = threading.Lock(), threading.local()
        self._patches, self._watch = contextlib.ExitStack(), contextlib.ExitStack()
        self._is_on = False

    def start(self, exit: Callable[[int], None]) -> None:
        """`exit` stands in for `os._exit`."""
        self._is_on = True
        self._patches.enter_context(self._watch)
        self._watch.enter_context(
            mock.patch.object(torch.nn.Module, "__call__", self._watching_modules())
        )
        for owner in (torch, transpile):
            stand_in = self._stand_in(owner.compile, owner is torch)
            self._patches.enter_context(mock.patch.object(owner, "compile", stand_in))
        self._patches.enter_context(mock.patch.object(transpile, "undo", lambda compiled: None))
        self._patches.enter_context(mock.patch.object(os, "_exit", exit))

    def finish(self) -> None:
        """What the script has compiled is plain eager code from here on."""
        self._is_on = False
        self._patches.close()

    def _stand_in(self, real: Callable[..., Any], is_torchs: bool) -> Callable[..., Any]:
        @functools.wraps(real)
        def compile(model: Any = None, **options: Any) -> Any:
            is_internal = torch_patch.is_bypassed() or torch_patch.is_internal_call(
                sys._getframe(1)
            )
            if is_internal or not self._is_on or options.get("disable"):
                return real(model, **options)
            self.uses_torch_compile |= is_torchs
            if model is None:
                return functools.partial(compile, **options)
            if inspect.isclass(model):
                model.__call__ = self._recording(model.__call__, options)  # type: ignore[method-assign]
                return model
            if not callable(model):
                return real(model, **options)  # for its error
            if not isinstance(model, torch.nn.Module):
                return self._recording(model, options)
            model, wrap = measuring.uncompiled(model), lambda one: self._recording(one, options)
            if options.get("inplace"):
                conversion.replace_call(model, wrap)
                return model
            return measuring.compiled_look_alike(model, wrap)

        return compile

    def _recording(self, target: Any, options: dict[str, Any]) -> Callable[..., Any]:
        model, options = measuring.uncompiled(target), dict(options)
        enable = checked_opt_ins(options.pop("enable", ()))
        options.pop("disable", None)
        options.pop("inplace", None)
        self._watch.close()
        with self._lock:
            self.outermost.clear()
            subject = self._subject(self.compiled, Subject(model, options, enable))

        @never_compiled_alone
        def recording(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not self._is_on:
                return target(*args, **kwargs)
            with self._calling(subject, args, kwargs):
                return target(*args, **kwargs)

        is_module = isinstance(target, torch.nn.Module)
        return functools.wraps(target.forward if is_module else target)(recording)

    def _watching_modules(self) -> Callable[..., Any]:
        real = torch.nn.Module.__call__

        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._is_inside:
                return real(module, *args, **kwargs)
            with self._lock:
                model = measuring.uncompiled(module)
                is_layer = _is_single_layer(model)
                subject = None if is_layer else self._subject(self.outermost, Subject(model))
            with self._calling(subject, args, kwargs):
                return real(module, *args, **kwargs)

        return call

    def _subject(self, subjects: dict[Hashable, Subject], new: Subject) -> Subject | None:
        key = _identity(new.model)
        if key not in subjects and len(subjects) >= MOST_MODELS:
            self.has_left_out = True
            return None
        return subjects.setdefault(key, new)

    @property
    def _is_inside(self) -> bool:
        return bool(getattr(self._thread, "is_inside", False))

    @contextlib.contextmanager
    def _calling(
        self, subject: Subject | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[None]:
        """A model that another one calls is explained as a part of that."""
        was_inside, self._thread.is_inside = self._is_inside, True
        try:
            if subject and not was_inside:
                with self._lock:
                    if not self._keep(subject, args, kwargs):
                        self._idle_calls += self._is_model(subject)
                if 0 < self._patience <= self._idle_calls:
                    self._stop()
            yield
        finally:
            self._thread.is_inside = was_inside

    def _is_model(self, subject: Subject) -> bool:
        """A module without parameters may be a transform, which runs for each sample of a batch."""
        model = subject.model
        if self.compiled or not isinstance(model, torch.nn.Module):
            return True
        return any(True for _ in model.parameters())

    def _keep(self, subject: Subject, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        owners = subject.model, getattr(subject.model, "__self__", None), *args
        training = tuple(one.training for one in owners if isinstance(one, torch.nn.Module))
        kind = training, Modes.now(), len(args), frozenset(kwargs)
        if len({*subject.kinds, kind}) > _MOST_KINDS_OF_CALL or measuring.is_transformed():
            return False
        earlier = subject.calls[-1] if subject.calls else self._latest
        if is_compared := (count := subject.kinds.count(kind)) < self._calls_of_a_kind:
            self._latest = call = Call(subject.model, args, kwargs, earlier)
            subject.calls.append(call)
            self._idle_calls = 0
        elif count < calls_to_pass_limit() and self._light_bytes_left > 0:
            call = LightCall(subject.model, args, kwargs, earlier)
            self._light_bytes_left -= call.argument_bytes()
        else:
            return False
        subject.sequence.append(call)
        subject.kinds.append(kind)
        return is_compared


def _identity(model: Any) -> Hashable:
    """A loop may make the same method or lambda anew in each iteration."""
    if isinstance(model, types.MethodType):
        return id(model.__self__), _identity(model.__func__)
    if isinstance(model, types.FunctionType) and not model.__closure__:
        return model.__code__.co_filename, model.__code__
    return id(model)


def _is_single_layer(module: torch.nn.Module) -> bool:
    """Such as a loss of torch's own, which nobody would call the script's model."""
    return type(module).__module__.startswith("torch.nn.") and not any(
        True for _ in module.children()
    )
