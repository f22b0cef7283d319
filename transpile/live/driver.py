"""Runs a compiled model, and between calls takes back the repairs that did not help."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from transpile.live import capture
from transpile.live.breaks import Place
from transpile.live.patches import Patches
from transpile.live.repairer import Repairer, search_for
from transpile.runtime._private import conversion
from transpile.runtime._private.conversion import Convert, Converted
from transpile.runtime._private.conversion_watch import LOCK
from transpile.runtime._private.frames import never_compiled_alone

_ROUNDS = 2
"""A whole model is tried on two calls, since the first may break only to set something up."""
_MOST_FAILED_CALLS = 3
_UNHELPFUL = "Dynamo leaves this code uncompiled for another break, so a repair gains nothing"
_entry_numbers = itertools.count()


@dataclass
class _Entry:
    """A function of ours that calls the model, so that all the model's code can still be swapped
    when Dynamo first traces it. There is one for each mode, as training may break elsewhere."""

    code: CodeType
    call: Callable[..., Any]
    hooks: tuple[int, ...]
    captures: bool = False
    failed_calls: int = 0
    rounds: list[dict[CodeType, set[Place]]] = field(default_factory=list)
    """For each call that kept a break: the frames that were compiled, and where they broke."""


class Driver:
    def __init__(self, enable: Collection[str], is_fatal: bool) -> None:
        self.repairer = Repairer(Patches(enable))
        self._is_fatal = is_fatal
        self._entries: dict[tuple[bool, bool], _Entry] = {}
        self._open_round: _Entry | None = None
        self._skipped: set[CodeType] = set()
        self._stale: set[CodeType] = set()
        self._is_unsettled = self._is_undone = False

    def runner(
        self, model: Any, direct: Callable[..., Any], wrap: conversion.Wrap
    ) -> Callable[..., Any]:
        """`direct` is what `torch.compile` itself would call."""
        is_module = isinstance(model, torch.nn.Module)
        entries, grad_enabled, hooks_of = self._entries, torch.is_grad_enabled, conversion.hooks_of

        @never_compiled_alone
        def run(*args: Any, **kwargs: Any) -> Any:
            mode, hooks = (is_module and model.training, grad_enabled()), ()
            hooks = hooks_of(model) if is_module else hooks  # type: ignore[assignment]
            entry = entries.get(mode) or self._new_entry(mode, model, hooks, wrap)
            # A graph does not notice a new hook on a module that it has inlined.
            call = entry.call if entry.hooks == hooks and not self._is_undone else direct
            has_failed = True
            try:
                if self._skipped:
                    self._retry_skipped(entry)
                try:
                    result = call(*args, **kwargs)
                except capture.AssumptionFailed:
                    call = direct
                else:
                    has_failed = False
                    return result
                result, has_failed = call(*args, **kwargs), False
                return result
            finally:
                if self._is_unsettled:
                    self._settle(has_failed)

        return run

    def undo(self) -> None:
        self._is_undone = True
        self.repairer.patches.undo()

    def convert(self, code: CodeType, convert: Convert) -> Converted:
        """Dynamo calls this for each frame that it has no graph for."""
        if self._is_undone:
            return convert()
        entry = next((entry for entry in self._entries.values() if entry.code is code), None)
        self._is_unsettled = True
        if entry:
            return self._convert_whole(entry, convert)
        search = search_for(code)
        converted = self.repairer.convert(search, convert, self._is_fatal)
        assert converted is not None
        if self._open_round:
            self._open_round.rounds[-1].setdefault(code, set()).update(search.staying)
            if search.staying and not conversion.has_code(converted):
                self._skipped.add(code)
        return converted

    def _convert_whole(self, entry: _Entry, convert: Convert) -> Converted:
        search = search_for(
            entry.code,
            is_whole_model=True,
            may_capture=not self._is_fatal and not entry.captures,
            is_capturing=entry.captures,
        )
        ledger, kept = self.repairer.ledger, dict(self.repairer.ledger.verdicts)
        converted = self.repairer.convert(search, convert, self._is_fatal)
        if converted and not search.staying:
            entry.captures = search.is_capturing
            for place in _places(entry.rounds) & ledger.places("kept"):
                ledger.change(place, "repaired" if place in self.repairer.served else "vanished")
            entry.rounds.clear()
            self._skipped.clear()
            return converted
        if entry.rounds and entry.rounds[0].get(entry.code) == search.staying:
            self._leave_again({place: v for place, v in kept.items() if v.status == "kept"})
        entry.rounds.append({entry.code: set(search.staying)})
        self._open_round = entry
        return conversion.uncompiled_this_time()

    def _leave_again(self, kept: dict[Place, Any]) -> None:
        """The model breaks where it did before, so what did not help then cannot help now."""
        ledger, patches = self.repairer.ledger, self.repairer.patches
        retried = set(kept) - ledger.places("kept")
        ledger.verdicts.update(kept)
        patches.leave(retried - self.repairer.served)
        self._drop_unhelpful()

    @never_compiled_alone
    def _new_entry(
        self, mode: tuple[bool, bool], model: Any, hooks: tuple[int, ...], wrap: conversion.Wrap
    ) -> _Entry:
        def entry(*args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs)

        with conversion.unwatched(), LOCK:
            # Dynamo keeps graphs on a code object, and what it knows of shapes under its name.
            name = f"{getattr(model, '__name__', type(model).__name__)}_{next(_entry_numbers)}"
            entry.__code__ = entry.__code__.replace(co_name=name)
            return self._entries.setdefault(mode, _Entry(entry.__code__, wrap(entry), hooks))

    @never_compiled_alone
    def _retry_skipped(self, entry: _Entry) -> None:
        """A frame that Dynamo skipped would not show that its break has gone."""
        with conversion.unwatched(), LOCK:
            if not self._open_round and conversion.may_compile():
                self._skipped = set(itertools.filterfalse(conversion.forget, self._skipped))

    @never_compiled_alone
    def _settle(self, has_failed: bool) -> None:
        with conversion.unwatched(), LOCK:
            entry, self._open_round = self._open_round, None
            if entry and has_failed and entry.failed_calls < _MOST_FAILED_CALLS:
                entry.failed_calls += 1  # bad input says little about the model
                entry.rounds.pop()
            elif entry and len(entry.rounds) >= _ROUNDS:
                conversion.compile_no_more(entry.code)
                self._skipped.clear()
                self._note_set_up(*entry.rounds[-_ROUNDS:])
            if not has_failed:
                self._drop_unhelpful()
            self._stale = set(itertools.filterfalse(conversion.forget, self._stale))
            self._is_unsettled = bool(self._stale)

    def _note_set_up(
        self, first: dict[CodeType, set[Place]], second: dict[CodeType, set[Place]]
    ) -> None:
        """A caller has no guard on what made its callee break, so it must be compiled afresh."""
        vanished = _places([{code: first[code] for code in first if code in second}])
        vanished -= _places([second])
        self._stale |= {code for code in first if code not in second and first[code] & vanished}
        for place in vanished & self.repairer.ledger.places("kept"):
            self.repairer.ledger.change(place, "vanished")

    def _drop_unhelpful(self) -> None:
        repairer = self.repairer
        idle = [
            unit for unit in repairer.patches.units if unit in repairer.judged - repairer.useful
        ]
        for place in repairer.ledger.places("repaired"):
            if any(unit.holds(*place) for unit in idle):
                repairer.ledger.change(place, "kept", _UNHELPFUL)
        repairer.patches.drop(idle)
        repairer.judged.difference_update(idle)


def _places(rounds: list[dict[CodeType, set[Place]]]) -> set[Place]:
    return functools.reduce(set.union, (p for one in rounds for p in one.values()), set[Place]())
