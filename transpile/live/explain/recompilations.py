"""Sums up a log of compilations by frame, in the names and lines of the user's code."""

from __future__ import annotations

import collections
import inspect
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

from transpile.live._dynamo.compile_log import Event
from transpile.live._dynamo.conversion_watch import as_written
from transpile.live.entry_frames import function_of
from transpile.live.explain.places import Place, Project
from transpile.live.explain.results import Compilations, FailedGuard, RecompiledFrame
from transpile.live.files import TORCH, TRANSPILE, is_internal
from transpile.live.input_names import InputNames

_RESUMED_AT = re.compile(r"_at_(\d+)$")
_STACK_SLOT = re.compile(r"`___stack\d+`")
_NTH_KEY = re.compile(r"list\(dict\.keys\([^()]*\)\)\[\d+\]")


def has_recompiled(events: Sequence[Event]) -> bool:
    return any(event.failures or event.limit is not None for event in events)


def compilations_of(events: Sequence[Event], model: Any, project: Project) -> Compilations:
    by_code = collections.defaultdict[int, list[Event]](list)
    for event in events:
        by_code[id(event.code)].append(event)  # Code objects compare by value.
    frames = [_frame(own, model, project) for own in by_code.values() if has_recompiled(own)]
    frames.sort(key=lambda one: (one.limit is None, -one.compilations, one.place))
    return Compilations(_count(events), tuple(frames))


def _count(events: Iterable[Event]) -> int:
    return sum(event.limit is None for event in events)


def _frame(events: Sequence[Event], model: Any, project: Project) -> RecompiledFrame:
    code, names = events[0].code, InputNames(model)
    start, function, resumes = _start_of(code, model, project)
    guards: dict[tuple[str, Place], FailedGuard] = {}
    for failure in (failure for event in events for failure in event.failures):
        subject = _readable(names.within(failure.subject, code))
        lines = [line for line in failure.stack if not is_internal(line[0])]
        # What one of torch's layers reads, the user knows by the line that calls the layer.
        lines = [line for line in lines if not line[0].startswith(TORCH)] or lines
        place = project.place(*lines[-1]) if lines else start
        first = FailedGuard(place, subject, failure.old, failure.new, 0)
        known = guards.get((subject, place), first)
        guards[subject, place] = replace(known, failures=known.failures + 1)
    limit = next((event.limit for event in events if event.limit is not None), None)
    ranked = sorted(guards.values(), key=lambda guard: -guard.failures)
    return RecompiledFrame(start, function, resumes, _count(events), limit, tuple(ranked))


def _readable(subject: str) -> str:
    """Dynamo has names of its own for an operand, and for a key that is no constant."""
    while _NTH_KEY.search(subject):
        subject = _NTH_KEY.sub("...", subject)
    return _STACK_SLOT.sub("an intermediate value", subject)


def _start_of(code: CodeType, model: Any, project: Project) -> tuple[Place, str, bool]:
    """Where the frame begins, in which function, and whether that is after a break."""
    written = as_written(code)
    resumed = _RESUMED_AT.search(code.co_name) if written is not code else None
    is_wrapper = written.co_filename.startswith((TRANSPILE, f"{TORCH}_dynamo"))
    if is_wrapper and (function := function_of(model)):
        written, resumed = getattr(inspect.unwrap(function), "__code__", written), None
    line = int(resumed[1]) if resumed else written.co_firstlineno
    return project.place(written.co_filename, line), written.co_name, bool(resumed)
