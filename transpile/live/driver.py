"""Runs a compiled model, and between calls undoes the repairs that did not help."""

from __future__ import annotations

import itertools
import logging
import weakref
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any

import torch

from transpile.live._dynamo import conversion
from transpile.live._dynamo.conversion import Convert, Converted
from transpile.live._dynamo.conversion_watch import BREAKS, LOCK, as_written, watching
from transpile.live.breaks import Place
from transpile.live.entry_frames import Entry, Round, entry_for
from transpile.live.patches import Patches
from transpile.live.repairer import Frozen, retry_frame
from transpile.live.search import Record, Search
from transpile.live.search_cache import SearchCache
from transpile.live.verdicts import Verdict
from transpile.runtime import _traced  # noqa: F401 - it registers what each site needs
from transpile.runtime._private.autograd import may_be_recomputed
from transpile.runtime._private.frames import never_compiled_alone

_Mode = tuple[bool, bool]
"""Whether the model trains, and whether gradients are on. Each mode may break elsewhere."""
_MOST_FAILED_CALLS = 3
_logger = logging.getLogger("transpile.fallback")
_UNHELPFUL = "Dynamo leaves this code uncompiled for another break, so a repair gains nothing"


class Driver:
    def __init__(self, enable: Collection[str], options: dict[str, Any]) -> None:
        self.record = Record(Patches(enable))
        self.companions = weakref.WeakSet[Driver]()
        """Those of the methods that a framework has compiled along with the module."""
        self._options = {**options, "enable": sorted(enable)}
        self._is_fatal = bool(options.get("fullgraph"))
        self._entries: dict[_Mode, Entry] = {}
        self._open_round: Entry | None = None
        self._before_round: dict[Place, Verdict] = {}
        self._skipped: set[CodeType] = set()
        self._stale: set[CodeType] = set()
        self._capturing: set[CodeType] = set()
        self._untraceable: dict[CodeType, Entry | None] = {}
        self._is_unsettled = self._is_frozen = self._is_undone = False

    def runner(
        self, model: Any, direct: Callable[..., Any], wrap: conversion.Wrap, has_entry: bool = True
    ) -> Callable[..., Any]:
        """`direct` is what `torch.compile` itself would call. Without `has_entry`, only that is."""
        module: Any = conversion.called_module(model)
        is_module = module is not None
        entries, grad_enabled = self._entries, torch.is_grad_enabled

        @never_compiled_alone
        def run(*args: Any, **kwargs: Any) -> Any:
            mode = is_module and module.training, grad_enabled()
            unguarded = conversion.unguarded(module) if is_module else ()
            entry = entries.get(mode) or self._new_entry(mode, model, wrap, has_entry)
            call = entry.call if entry.unguarded == unguarded and not self._is_undone else direct
            has_failed = True
            try:
                if self._skipped:
                    self._retry_skipped()
                result, has_failed = call(*args, **kwargs), False
                return result
            finally:
                if self._is_unsettled:
                    self._settle(has_failed)

        return run

    def undo(self) -> None:
        self._is_undone = True
        self.record.patches.undo()
        self.record.eager_calls.clear()
        for driver in self.companions:
            driver.undo()

    def convert(self, frame: Any, convert: Convert) -> Converted:
        """Dynamo calls this for each frame that it has no graph for."""
        if self._is_undone:
            return convert()
        code = frame.f_code
        entry = next((entry for entry in self._entries.values() if entry.code is code), None)
        self._is_unsettled = True
        is_needed = self._is_fatal or self.record.ledger.verdicts
        if entry and not is_needed and entry.meets_many_signatures(frame):
            entry.close()
            return conversion.uncompiled_this_time()
        try:
            return self._convert_whole(entry, convert) if entry else self._convert(frame, convert)
        except (*conversion.FORESEEN_ERRORS, conversion.InternalError) as error:
            if self._is_fatal or not self.record.ledger.verdicts:
                raise
            _logger.info("tracing `%s` raised %r, so it runs in eager mode", code.co_name, error)
        # With its breaks this code may have run as Python, and raised the model's own error.
        self._untraceable[code] = entry
        return conversion.uncompiled_this_time()

    def _convert(self, frame: Any, convert: Convert) -> Converted:
        code = frame.f_code
        if self._is_frozen or may_be_recomputed():
            self._freeze()
            with watching(Frozen(), ()):
                return convert()
        # Beside eager calls or hooks, this frame may be all that there is of the model's graph.
        captures = code in self._capturing
        place = code.co_filename, code.co_firstlineno
        is_between_hooks = any(entry.hooked_forward == place for entry in self._entries.values())
        may_capture = (bool(self.record.eager_calls) or is_between_hooks) and not captures
        search = Search(
            self.record, as_written(code), may_capture=may_capture, is_capturing=captures
        )
        converted = retry_frame(search, convert, self._is_fatal)
        assert converted is not None
        if search.is_idle:
            self.record.eager_calls.note_idle(frame)
        (self._capturing.add if search.is_capturing else self._capturing.discard)(code)
        if self._open_round:
            self._open_round.rounds[-1].setdefault(code, set()).update(search.remaining)
            if search.remaining and not conversion.has_code(converted):
                self._skipped.add(code)
        return converted

    def _convert_whole(self, entry: Entry, convert: Convert) -> Converted:
        on_disk = SearchCache(entry.description, self._options)
        if entry.is_new:
            entry.is_new, entry.captures = False, on_disk.recall(self.record)
        search = Search(
            self.record,
            entry.code,
            is_whole_model=True,
            may_capture=not entry.captures,
            is_capturing=entry.captures,
        )
        ledger, kept = self.record.ledger, dict(self.record.ledger.verdicts)
        search.needs_repair = entry.needs_repair
        try:
            converted = retry_frame(search, convert, self._is_fatal)
        except conversion.InternalError:  # The model's own frame may not have it.
            converted = None
        except BREAKS as error:
            if not (entry.needs_repair and "torch.compiler.disable" in str(error)):
                raise
            converted = None
        if converted and not search.remaining:
            entry.captures = search.is_capturing
            for place in _places(entry.rounds) & ledger.places("kept"):
                ledger.change(place, "repaired" if place in self.record.served else "vanished")
            entry.note_success()
            on_disk.store(self.record, entry.captures)
            self._skipped.clear()
            return converted
        if entry.rounds and entry.rounds[0].get(entry.code) == search.remaining:
            self._leave_again({place: v for place, v in kept.items() if v.status == "kept"})
        if search.ends_at_eager_call or entry.needs_repair:  # It would on every call.
            entry.close()
            return conversion.uncompiled_this_time()
        entry.note_failure(search.remaining)
        self._open_round, self._before_round = entry, kept
        if self._is_frozen or may_be_recomputed():
            self._freeze()
        return conversion.uncompiled_this_time()

    def _freeze(self) -> None:
        """Checkpointing runs this call again, and needs the very same graphs then."""
        if self._open_round:
            self._open_round.close()
        self._is_frozen, self._open_round = True, None
        self._skipped, self._stale = set(), set()

    def _leave_again(self, kept: dict[Place, Verdict]) -> None:
        """The model breaks where it did before, so what did not help then cannot help now."""
        ledger, patches = self.record.ledger, self.record.patches
        retried = set(kept) - ledger.places("kept")
        ledger.verdicts.update(kept)
        patches.leave(retried - self.record.served)
        self._drop_unhelpful()

    @never_compiled_alone
    def _new_entry(self, mode: _Mode, model: Any, wrap: conversion.Wrap, is_used: bool) -> Entry:
        with conversion.unwatched(), LOCK:
            entry = entry_for(model, self._options, mode, wrap)
            entry.unguarded = entry.unguarded if is_used else None
            return self._entries.setdefault(mode, entry)

    @never_compiled_alone
    def _retry_skipped(self) -> None:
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
                self.record.ledger.verdicts.update(self._before_round)
            elif entry and entry.is_hopeless():
                entry.close()
                self._skipped.clear()
                for first, second in itertools.pairwise(entry.rounds[-2:]):
                    self._note_set_up(first, second)
            self._close_untraceable(has_failed)
            if not (has_failed or self._is_frozen):
                self._drop_unhelpful()
            self._stale = set(itertools.filterfalse(conversion.forget, self._stale))
            self._is_unsettled = bool(self._stale)
            self.record.ledger.log_news()

    def _close_untraceable(self, has_failed: bool) -> None:
        """If the call has raised nothing, Dynamo would fail on these frames again on each call."""
        for code, entry in () if has_failed else self._untraceable.items():
            if entry:
                entry.close()
            else:
                conversion.compile_no_more(code)
        self._untraceable.clear()

    def _note_set_up(self, first: Round, second: Round) -> None:
        """A caller has no guard on what made its callee break, so it must be compiled afresh."""
        vanished = _places([{code: first[code] for code in first if code in second}])
        vanished -= _places([second])
        self._stale |= {code for code in first if code not in second and first[code] & vanished}
        for place in vanished & self.record.ledger.places("kept"):
            self.record.ledger.change(place, "vanished")

    def _drop_unhelpful(self) -> None:
        record = self.record
        # Another model may have compiled the frame that needs it, for both.
        idle = {unit for unit in record.judged - record.useful if not unit.is_in_graph}
        for place in record.ledger.places("repaired"):
            if any(unit.holds(*place) for unit in idle):
                record.ledger.change(place, "kept", _UNHELPFUL)
        record.patches.drop(idle)
        record.judged -= idle


def _places(rounds: list[Round]) -> set[Place]:
    return {place for one in rounds for places in one.values() for place in places}
