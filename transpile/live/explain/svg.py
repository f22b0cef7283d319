"""Draws a graph as SVG: a row for each step in order, and an arc for each value that skips rows.

A large graph is drawn by modules, at the greatest depth that still fits.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from transpile.live.explain.results import Operation
from transpile.live.explain.wording import count, printable

MOST_ROWS = 28
_WIDTH, _ROW, _BOX, _LEFT = 300, 26, 20, 38
_CHARACTER = 6.7
"""The width of one, in the page's monospace at 11 pixels."""
_JOINS = ("where", "cond", "while_loop", "effect")
"""What a repair turns a branch, a loop, a guard or a message into."""


class _Row(NamedTuple):
    label: str
    members: range


def drawing(operations: Sequence[Operation]) -> str:
    rows = _rows(operations)
    height = max(len(rows), 1) * _ROW + 4
    title = f"A graph of {count(len(operations), 'operation')}"
    parts = [*_arcs(operations, rows)]
    parts += (_box(operations, row, number) for number, row in enumerate(rows))
    return (
        f'<svg class="graph" viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{title}">'
        f"{''.join(parts)}</svg>"
    )


def _rows(operations: Sequence[Operation]) -> list[_Row]:
    singly = [_Row(one.name, range(i, i + 1)) for i, one in enumerate(operations)]
    if len(singly) <= MOST_ROWS:
        return singly
    deepest = max(len(one.modules) for one in operations)
    levels = [_by_module(operations, depth) for depth in range(deepest + 1)]
    fitting = [rows for rows in levels if len(rows) <= MOST_ROWS]
    rows = max(fitting, key=len)
    if len(rows) > 3:
        return rows
    # No depth shows both the whole and some detail, so neighbours share a row.
    finer = next((rows for rows in levels if len(rows) > MOST_ROWS), singly)
    size = -(-len(finer) // MOST_ROWS)
    groups = (finer[start : start + size] for start in range(0, len(finer), size))
    return [_Row(_span(g), range(g[0].members.start, g[-1].members.stop)) for g in groups]


def _by_module(operations: Sequence[Operation], depth: int) -> list[_Row]:
    rows, start = [], 0
    for modules, group in itertools.groupby(operations, lambda one: one.modules[:depth]):
        members = list(group)
        is_whole = len(modules) == depth
        label = modules[-1] if modules and is_whole else ""
        rows.append(_Row(label or _commonest(members, 2), range(start, start + len(members))))
        start += len(members)
    return rows


def _commonest(operations: Sequence[Operation], most: int) -> str:
    names = collections.Counter(one.name for one in operations)
    shown = ", ".join(name for name, _ in names.most_common(most))
    return f"{shown}, …" if len(names) > most else shown


def _span(rows: Sequence[_Row]) -> str:
    return rows[0].label if len(rows) == 1 else f"{rows[0].label} … {rows[-1].label}"


def _arcs(operations: Sequence[Operation], rows: Sequence[_Row]) -> Iterator[str]:
    row_of = [number for number, row in enumerate(rows) for _ in row.members]
    links = {(row_of[s], row_of[i]) for i, one in enumerate(operations) for s in one.inputs}
    for source, target in sorted(links):
        top, bottom = (number * _ROW + _ROW // 2 + 2 for number in (source, target))
        if target == source + 1:
            yield f'<path d="M{_LEFT + 14} {top}V{bottom}"/>'
        elif target > source:
            bend = _LEFT - min(10 + 4 * (target - source), _LEFT + 8)
            yield f'<path d="M{_LEFT} {top}C{bend} {top} {bend} {bottom} {_LEFT} {bottom}"/>'


def _box(operations: Sequence[Operation], row: _Row, number: int) -> str:
    members = [operations[index] for index in row.members]
    is_group = len(members) > 1
    note = f"{len(members):,} ops" if is_group else members[0].shape[:18]
    inside = members[0].modules[-1:] if not is_group else ()
    tip = " ".join([row.label, f"({_commonest(members, 8)})", *inside])
    room = int((_WIDTH - _LEFT - 24) / _CHARACTER) - len(note)
    label = row.label if len(row.label) <= room else f"…{row.label[1 - room :]}"
    kind = "join" if any(one.name in _JOINS for one in members) else "group" if is_group else "op"
    top = number * _ROW + (_ROW - _BOX) // 2 + 2
    return (
        f'<g class="{kind}"><title>{escape(printable(tip))}</title>'
        f'<rect x="{_LEFT}" y="{top}" width="{_WIDTH - _LEFT - 6}" height="{_BOX}" rx="5"/>'
        f'<text x="{_LEFT + 7}" y="{top + 14}">{escape(printable(label))}</text>'
        f'<text class="note" x="{_WIDTH - 13}" y="{top + 14}">{escape(note)}</text></g>'
    )
