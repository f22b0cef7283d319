"""Joins the breaks of plain `torch.compile`, the verdicts of the repair, and an eager run."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from transpile.engine.registry import rule_named
from transpile.live.breaks import Break, Place
from transpile.live.explain.coverage import Coverage, can_follow
from transpile.live.explain.places import Project
from transpile.live.explain.results import Branch, GraphBreak
from transpile.live.explain.statements import Conditional, Statements
from transpile.live.patches import Change
from transpile.live.verdicts import RUNS_EAGERLY, Handling, Status, Verdict
from transpile.observations import BreakKind

_HIDDEN = "an earlier break hides this one from torch.compile"
_CONSEQUENCE = "it goes away without a rewrite of its own"
_INSIDE_EAGER_CALL = "it is inside a call that runs outside the graph"
_OF_ANOTHER = re.compile(r"another (graph )?break")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
"""It would make two reports of the same code differ."""


def _nearest(row: GraphBreak, causes: list[GraphBreak]) -> GraphBreak | None:
    """The next one in its function, or the last there, or else the only one."""
    beside = [c for c in causes if (c.place.file, c.function) == (row.place.file, row.function)]
    later = [one for one in beside if one.place > row.place]
    return next(iter(later or beside[-1:] or (causes if len(causes) == 1 else ())), None)


class Sites:
    def __init__(
        self,
        seen: Sequence[Break],
        served: Sequence[Place],
        verdicts: Sequence[Verdict],
        handlings: Mapping[Place, Handling],
        changes: Sequence[Change],
        project: Project,
    ) -> None:
        """`seen` broke under plain `torch.compile`. At `served`, the source is repaired already."""
        self._seen, self._handlings, self._project = seen, handlings, project
        self._in_file = functools.cache(Statements)
        whole = {self._statement(*place) for place in served}
        whole -= {self._statement(*found.place) for found in seen}
        self._verdicts = verdicts = [
            verdict
            for verdict in verdicts
            if verdict.status != "repaired" or self._statement(*verdict.found.place) not in whole
        ]
        self._rewritten = {
            (change.file, finding.line): finding
            for change in changes
            for finding in change.findings
            if finding.fixed and self._statement(change.file, finding.line) not in whole
        }
        self._conditionals: dict[str, dict[Conditional, None]] = collections.defaultdict(dict)
        found = [*seen, *(verdict.found for verdict in verdicts)]
        for file, line in (*(one.place for one in found), *self._rewritten):
            nodes = filter(can_follow, self._in_file(file).conditionals(line))
            self._conditionals[file].update(dict.fromkeys(nodes))
        self.coverage = Coverage({file: list(nodes) for file, nodes in self._conditionals.items()})
        """The caller has this follow the calls before it asks for the results."""

    def breaks(self) -> tuple[GraphBreak, ...]:
        rows = {
            v.found.place: self._row(v.found, v.status, v.reason, v.advice) for v in self._verdicts
        }
        judged = {self._statement(*place): place for place in rows}
        exact = {found.place for found in self._seen}
        rewritten = {self._statement(*place) for place in self._rewritten}
        eager: dict[Place | None, GraphBreak] = {
            place: row for place, row in rows.items() if RUNS_EAGERLY in row.reason
        }
        for found in self._seen:
            # Repaired code may break on another line of the same statement.
            place = (
                found.place if found.place in rows else judged.get(self._statement(*found.place))
            )
            row = rows.get(place) if place else None
            if place and place not in exact:
                rows.pop(place, None)
            if row:
                rows[found.place] = self._row(found, row.status, row.reason, row.advice)
            elif call := eager.get(found.caller):
                rows[found.place] = replace(
                    self._row(found, "kept", _INSIDE_EAGER_CALL), caused_by=call.place
                )
            else:
                is_rewritten = self._statement(*found.place) in rewritten
                how = "" if is_rewritten else _CONSEQUENCE
                rows[found.place] = self._row(found, "repaired", how)
        listed = {self._statement(*place) for place in rows}
        for place in self._rewritten:
            if self._statement(*place) not in listed and (hidden := self._hidden(*place)):
                rows[place] = hidden
        handled = {place: self._with_handling(row, place) for place, row in rows.items()}
        return tuple(sorted(self._with_causes(handled), key=lambda row: row.place))

    def _with_causes(self, rows: dict[Place, GraphBreak]) -> Iterator[GraphBreak]:
        inner = {self._statement(*v.found.place): v.inner for v in self._verdicts if v.inner}
        kept = {p: row for p, row in rows.items() if row.status == "kept" and not row.caused_by}
        causes = {
            self._statement(*place): row
            for place, row in kept.items()
            if self._statement(*place) not in inner and not _OF_ANOTHER.search(row.reason)
        }
        for place, row in rows.items():
            statement, cause = self._statement(*place), None
            if place in kept and (held := inner.get(statement)):
                cause = causes.get(self._statement(*held))
            elif place in kept and statement not in causes:
                cause = _nearest(row, sorted(causes.values(), key=lambda one: one.place))
            yield replace(row, caused_by=cause.place) if cause else row

    def branches(self) -> tuple[Branch, ...]:
        """A repair may cover functions that never ran. Those are left out."""
        taken, entered = self.coverage.taken, self.coverage.visits
        branches = (
            Branch(
                self._project.place(file, node.test.lineno), taken[node, True], taken[node, False]
            )
            for file, nodes in self._conditionals.items()
            for node in nodes
            if any((file, line) in entered for line in self._in_file(file).function(node.lineno))
        )
        return tuple(sorted(branches, key=lambda branch: branch.place))

    def _with_handling(self, row: GraphBreak, place: Place) -> GraphBreak:
        """The runtime may file a site under another line of its statement."""
        file, lines = self._statement(*place)
        places = place, *((file, line) for line in lines)
        found = next(filter(None, map(self._handlings.get, places)), Handling())
        if (row.status == "repaired") != (found.repair is not None):
            return row
        reason = "" if row.reason == _CONSEQUENCE else row.reason
        return replace(row, reason=reason, repair=found.repair, **found.read._asdict())

    def _statement(self, file: str, line: int) -> tuple[str, range]:
        return file, self._in_file(file).header(line)

    def _row(self, found: Break, status: Status, reason: str = "", advice: str = "") -> GraphBreak:
        place, tensors = self._project.place(*found.place), tuple(sorted(found.tensors))
        cause, reason = (_ADDRESS.sub("", text) for text in (found.original, reason))
        return GraphBreak(place, found.function, found.kind, cause, tensors, status, reason, advice)

    def _hidden(self, file: str, line: int) -> GraphBreak | None:
        """Dynamo does not look past a break in a loop. The eager run shows what lies there."""
        places = [(file, number) for number in self._in_file(file).header(line)]
        visit = next(filter(None, map(self.coverage.visits.get, places)), None)
        kind = next(filter(None, map(self.coverage.reads.get, places)), None)
        if rule_named(self._rewritten[file, line].rule).breaks is BreakKind.MESSAGE:
            kind = BreakKind.MESSAGE
        if not (visit and kind):
            return None
        place, tensors = self._project.place(file, line), tuple(sorted(visit.tensors))
        return GraphBreak(place, visit.function, kind, _HIDDEN, tensors, "repaired")
