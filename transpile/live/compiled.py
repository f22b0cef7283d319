"""`transpile.compile` and `transpile.undo`."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch

from transpile.hook import torch_patch
from transpile.hook.loader import checked_opt_ins
from transpile.live import opt_ins
from transpile.live.torchs_compile import torchs_compile
from transpile.runtime._private import frames
from transpile.runtime._private.untraced import skipped_by_dynamo

if TYPE_CHECKING:
    from transpile.live.breaks import Place
    from transpile.live.patches import Change
    from transpile.live.verdicts import Handling, Verdict

try:
    from transpile.live._dynamo import conversion, conversion_watch
    from transpile.live.breaks import breaks_from
    from transpile.live.driver import Driver
    from transpile.live.input_names import InputNames
except (ImportError, AttributeError, RuntimeError) as error:
    _UNSUPPORTED: Exception | None = error
else:
    _UNSUPPORTED = None

_DRIVER = "_transpile_driver"


@skipped_by_dynamo
def compile(
    model: Any = None, *, inplace: bool = False, enable: Collection[str] = (), **options: Any
) -> Any:
    """`torch.compile(model, **options)`, with the graph breaks repaired as Dynamo meets them.

    The functions that break are rewritten in memory, whichever package they are in. No file
    changes, and nothing runs twice. `enable` names opt-in rules to turn on.

    With `inplace`, it compiles a module as `Module.compile` does and returns that module, which
    keeps its class, its signature and the keys of its `state_dict`.
    """
    if torch.compiler.is_dynamo_compiling():  # The trace goes on into `model`, as for torch's.
        return torch_patch.unchanged(model)
    is_assigned = torch.compile is compile  # by the user, in place of `patch_torch`
    if torch_patch.is_bypassed() or is_assigned and torch_patch.is_internal_call(sys._getframe(1)):
        return torchs_compile(model, **options)
    enable = checked_opt_ins(enable)
    if model is None:
        torchs_compile(**options)  # reports a wrong option now
        return functools.partial(compile, inplace=inplace, enable=enable, **options)
    if inplace and not isinstance(model, torch.nn.Module):
        raise TypeError(f"inplace=True needs a module, not {type(model).__name__}")
    if not callable(model):
        raise TypeError(f"a module or a function is needed, not {type(model).__name__}")
    if _UNSUPPORTED:
        frames.warn_unsupported(_UNSUPPORTED)
        if not inplace:
            return torchs_compile(model, **options)
        with torch_patch.bypassed():
            torch.nn.Module.compile(model, **options)
        return model
    if inplace:
        conversion.replace_call(model, functools.partial(_compile, enable=enable, options=options))
        return model
    model = conversion.uncompiled(model)
    owner = conversion.called_module(model)  # differs from `model` under `Module.compile`
    is_skipped = owner is not None and owner is not model and conversion.is_layer_of_torch(owner)
    return _compile(model, enable, options, has_entry=not is_skipped)


def _compile(
    model: Any, enable: Collection[str], options: dict[str, Any], has_entry: bool = True
) -> Any:
    driver = Driver(enable, options)
    switch, eager_calls = opt_ins.switching_to(enable), driver.record.eager_calls
    wrap = conversion.intercepted(driver.convert, model, options, switch, eager_calls=eager_calls)
    if wrap is None:
        return model
    driver.record.ledger.names = InputNames(model)
    compiled = wrap(model)
    if inspect.isclass(model):
        setattr(compiled, _DRIVER, driver)
        return compiled
    if isinstance(model, torch.nn.Module):
        compiled.forward = driver.runner(model, compiled.forward, wrap)
        # A copy or a pickle is compiled anew. Dynamo would not recognize a subclass.
        again = functools.partial(compile, enable=enable, **options)
        own = weakref.ref(compiled)  # a framework may give it another module
        compiled.__dict__["__reduce_ex__"] = lambda _: (again, (conversion.uncompiled(own()),))
        compiled.dynamo_ctx = _Context(compiled.dynamo_ctx, again, driver)
    else:
        runner = functools.wraps(compiled)(driver.runner(model, compiled, wrap, has_entry))
        compiled = conversion.posing_as(runner, compiled)
    compiled.__dict__[_DRIVER] = driver
    return compiled


class _Context:
    """A compiled module's `dynamo_ctx`, with which a framework compiles its other methods alike."""

    def __init__(self, torchs: Any, compile: Callable[[Any], Any], driver: Driver) -> None:
        self._torchs, self._compile, self._driver = torchs, compile, driver

    def __call__(self, function: Any) -> Any:
        compiled = self._compile(function)
        self._driver.companions.update(filter(None, [_find_driver(compiled)]))
        return compiled

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torchs, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return functools.partial, (self._compile,)


def undo(compiled: Any) -> None:
    """Gives the functions that `compiled` has repaired their original code back.

    It then behaves as the result of `torch.compile` does. A function that another compiled model
    has repaired too stays as it is, until that one is undone.
    """
    _driver_of(compiled).undo()


def verdicts_of(compiled: Any) -> list[Verdict]:
    driver = _driver_of(compiled)
    ledgers = [one.record.ledger for one in (driver, *driver.companions)]
    return [verdict for ledger in ledgers for verdict in ledger.verdicts.values()]


def handlings_of(compiled: Any) -> dict[Place, Handling]:
    return _driver_of(compiled).record.ledger.handlings()


def changes_of(compiled: Any) -> list[Change]:
    return _driver_of(compiled).record.patches.changes()


def watched(model: Any, **options: Any) -> Any:
    """`torch.compile`, with each break recorded as kept."""
    driver = Driver((), options)

    class Recorder(conversion_watch.Watch):
        def on_break(self, error: Exception) -> None:
            for found in breaks_from(error):
                driver.record.ledger.enter(found, "kept", found.cause)

    def convert(frame: Any, attempt: conversion.Convert) -> conversion.Converted:
        with conversion_watch.watching(recorder := Recorder(), ()):
            converted = attempt()
        if conversion.has_code(converted):
            driver.record.ledger.note_graph(frame.f_code, recorder.served, recorder.reads)
        return converted

    wrap = conversion.intercepted(convert, None, options)
    if wrap is None:
        raise RuntimeError("torch.compile is disabled")
    compiled = wrap(conversion.uncompiled(model))
    compiled.__dict__[_DRIVER] = driver
    return compiled


def _find_driver(compiled: Any) -> Driver | None:
    holders = (compiled,) if _UNSUPPORTED else (compiled, conversion.own_call(compiled))
    return next(filter(None, (getattr(one, "__dict__", {}).get(_DRIVER) for one in holders)), None)


def _driver_of(compiled: Any) -> Driver:
    if (driver := _find_driver(compiled)) is None:
        raise TypeError(f"this {type(compiled).__name__} is not a result of transpile.compile")
    return driver
