"""`transpile.compile` and `transpile.undo`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch

from transpile.hook.loader import checked_opt_ins
from transpile.live import opt_ins
from transpile.runtime._private import frames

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


def compile(model: Any = None, *, enable: Collection[str] = (), **options: Any) -> Any:
    """`torch.compile(model, **options)`, with the graph breaks repaired as Dynamo meets them.

    The functions that break are rewritten in memory, whichever package they are in. No file
    changes, and nothing runs twice. `enable` names opt-in rules to turn on.
    """
    enable = checked_opt_ins(enable)
    if model is None:
        torch.compile(**options)  # reports a wrong option now
        return functools.partial(compile, enable=enable, **options)
    if not callable(model):
        raise TypeError(f"a module or a function is needed, not {type(model).__name__}")
    if _UNSUPPORTED:
        frames.warn_unsupported(_UNSUPPORTED)
        return torch.compile(model, **options)
    model, driver = conversion.uncompiled(model), Driver(enable, options)
    wrap = conversion.intercepted(driver.convert, options, opt_ins.switching_to(enable))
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
        compiled.__dict__["__reduce_ex__"] = lambda _: (again, (model,))
    else:
        runner = functools.wraps(compiled)(driver.runner(model, compiled, wrap))
        conversion.pose_as(runner, compiled)
        compiled = runner
    compiled.__dict__[_DRIVER] = driver
    return compiled


def undo(compiled: Any) -> None:
    """Gives the functions that `compiled` has repaired their original code back.

    It then behaves as the result of `torch.compile` does. A function that another compiled model
    has repaired too stays as it is, until that one is undone.
    """
    _driver_of(compiled).undo()


def verdicts_of(compiled: Any) -> list[Verdict]:
    return list(_driver_of(compiled).record.ledger.verdicts.values())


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

    def convert(code: CodeType, attempt: conversion.Convert) -> conversion.Converted:
        with conversion_watch.watching(recorder := Recorder(), ()):
            converted = attempt()
        if conversion.has_code(converted):
            driver.record.ledger.note_graph(code, recorder.served, recorder.reads)
        return converted

    wrap = conversion.intercepted(convert, options)
    if wrap is None:
        raise RuntimeError("torch.compile is disabled")
    compiled = wrap(conversion.uncompiled(model))
    compiled.__dict__[_DRIVER] = driver
    return compiled


def _driver_of(compiled: Any) -> Driver:
    driver: Driver | None = getattr(compiled, "__dict__", {}).get(_DRIVER)
    if driver is None:
        raise TypeError(f"this {type(compiled).__name__} is not a result of transpile.compile")
    return driver
