"""Swaps the `__code__` of live functions. All compiled models share this, under Dynamo's lock."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Collection, Iterator
from dataclasses import replace
from types import CodeType, FunctionType

import transpile.runtime
from transpile.engine.observed import Repair
from transpile.live import opt_ins, sources
from transpile.live._dynamo.conversion_watch import LOCK
from transpile.live.sources import Request, SourceFile, Span


class Unit:
    """An outermost `def`, with the functions nested in it. It is rewritten as a whole."""

    def __init__(self, source: SourceFile, span: Span) -> None:
        self.source, self.span = source, span
        self.requests: dict[object, Request] = {}
        """By owner."""
        self.swapped = weakref.WeakSet[FunctionType]()
        self.has_foreign_code = False
        """Whether a live function here is not what the source compiles to."""
        self.is_in_graph = False
        """Whether a graph holds one of its repairs, whoever compiled that."""
        self._repairs: dict[Request, Repair] = {}
        # The same text always gets the same objects, since Dynamo keeps its graphs on them.
        self._variants: dict[str, list[CodeType]] = {}
        self._current: list[CodeType] = []
        self._originals: list[CodeType] = []
        self._replaced = weakref.WeakKeyDictionary[FunctionType, CodeType]()

    def holds(self, file: str, line: int) -> bool:
        return file == self.source.file and self.span[0] <= line <= self.span[1]

    def repair(self, request: Request) -> Repair:
        if request not in self._repairs:
            self._repairs[request] = self.source.repair(self.span, request)
        return self._repairs[request]

    def site_line(self, line: int) -> int:
        moved = (repair.site_lines for repair in self._repairs.values())
        return next((lines[line] for lines in moved if line in lines), line)

    def is_outdated(self, code: CodeType) -> bool:
        """Whether a frame began with code that its function no longer has."""
        is_replaced = bool(self._current) and _is_in(code, self._originals)
        return (is_replaced or self._is_repaired(code)) and not _is_in(code, self._current)

    def _is_repaired(self, code: CodeType) -> bool:
        return any(_is_in(code, variant) for variant in self._variants.values())

    def wanted(self) -> list[CodeType]:
        """A site is repaired if any owner wants it, and by an opt-in rule for that owner alone."""
        requests = list(self.requests.values()) if not _suspensions else []
        if not requests:
            return []
        shared = Request(
            frozenset().union(*(request.observed for request in requests)),
            frozenset.intersection(*(request.left for request in requests)),
        )
        ordinary = self.repair(shared)
        named = {opt_ins.key_of(request.enable): request.enable for request in requests}
        repairs = {key: self.repair(replace(shared, enable=named[key])) for key in sorted(named)}
        special = {key: repair for key, repair in repairs.items() if repair.after != ordinary.after}
        if ordinary.tree is None and not special:
            return []
        text = repr([ordinary.after, *((key, repair.after) for key, repair in special.items())])
        if text not in self._variants:
            written = self.source.tree
            trees = {key: repair.tree or written for key, repair in special.items()}
            tree = opt_ins.switched(written, self.span, ordinary.tree or written, trees)
            self._variants[text] = self.source.compile(tree, self.span)
        return self._variants[text]

    def swap(self, function: FunctionType) -> bool:
        """Gives `function` the current code. Returns whether that changed it."""
        code = function.__code__
        if self._is_repaired(code):
            # A closure that repaired code made has no original of its own.
            original = self._replaced.get(function) or sources.counterpart(code, self._originals)
        elif self.source.is_source_of(code, self.span, function.__globals__):
            original = code
            self._originals += [
                one for one in (code, *sources.nested_in(code)) if not _is_in(one, self._originals)
            ]
        else:
            original, self.has_foreign_code = None, True
        if original is None:
            return False
        new = sources.counterpart(original, self._current) or original
        if new is original:
            self.swapped.discard(function)
        else:
            # The name stays after an undo, as a running frame may still need it.
            function.__globals__[sources.RUNTIME_NAME] = transpile.runtime
            if any(opt_ins.SWITCH_NAME in one.co_names for one in self._current):
                function.__globals__[opt_ins.SWITCH_NAME] = opt_ins.switch
            self._replaced[function] = original
            self.swapped.add(function)
        function.__code__ = new
        return new is not code


_units: dict[tuple[SourceFile, Span], Unit] = {}
_suspensions: list[object] = []


def unit_at(file: str, line: int) -> Unit:
    """Raises Unrepairable."""
    source = sources.source_of(file)
    key = source, source.span_of(line)
    return _units.get(key) or _units.setdefault(key, Unit(*key))


def apply(units: Collection[Unit], is_forced: bool = False) -> bool:
    """Makes the live functions follow the requests. Returns whether any of them changed."""
    by_file: dict[str, list[Unit]] = {}
    for unit in units:
        wanted = unit.wanted()
        if (wanted or unit._current) and (is_forced or wanted is not unit._current):
            unit._current = wanted
            unit.is_in_graph &= bool(wanted)
            by_file.setdefault(unit.source.file, []).append(unit)
    changed = False
    for function in _live_functions() if by_file else ():
        code = function.__code__
        for unit in by_file.get(code.co_filename, ()):
            if unit.holds(code.co_filename, code.co_firstlineno):
                changed |= unit.swap(function)
    return changed


def is_outdated(code: CodeType) -> bool:
    place = code.co_filename, code.co_firstlineno
    return any(unit.holds(*place) and unit.is_outdated(code) for unit in _units.values())


def units_holding(places: Collection[tuple[str, int]]) -> list[Unit]:
    repaired = (unit for unit in _units.values() if unit.requests)
    return [unit for unit in repaired if any(unit.holds(*place) for place in places)]


def units_of(codes: Collection[CodeType]) -> list[Unit]:
    return units_holding([(code.co_filename, code.co_firstlineno) for code in codes])


def as_defined(function: FunctionType) -> CodeType:
    """The code that it had before any repair."""
    originals = (unit._replaced[function] for unit in _units.values() if function in unit.swapped)
    return next(originals, function.__code__)


def site_of(file: str, line: int) -> tuple[str, int]:
    """The place of the site that a `where` or a guard at `line` stands for."""
    lines = (unit.site_line(line) for unit in _units.values() if unit.holds(file, line))
    return file, min(lines, default=line)


def swapped_functions() -> list[FunctionType]:
    return [function for unit in _units.values() for function in unit.swapped]


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Meanwhile, every function has its original code."""
    try:
        with LOCK:
            _suspensions.append(object())
            apply(_units.values())
        yield
    finally:
        with LOCK:
            _suspensions.pop()
            apply(_units.values())


def _live_functions() -> list[FunctionType]:
    objects = gc.get_objects()
    if gc.get_freeze_count():  # The collector no longer lists those, so follow references.
        seen, objects = {id(sys.modules)}, [sys.modules, *objects]
        for holder in objects:
            new = [o for o in gc.get_referents(holder) if id(o) not in seen and gc.is_tracked(o)]
            seen.update(map(id, new))
            objects += new
    return [one for one in objects if type(one) is FunctionType]


def _is_in(code: CodeType, codes: Collection[CodeType]) -> bool:
    """`in` would compare by value."""
    return any(code is other for other in codes)
