"""The outcome of each graph break, with its reason and advice."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import CodeType
from typing import Literal

from transpile.engine.registry import rule_named
from transpile.findings import Finding
from transpile.live._dynamo.conversion_watch import Read
from transpile.live.breaks import Break, Place
from transpile.live.files import package_of
from transpile.live.input_names import InputNames
from transpile.observations import BreakKind

Status = Literal["repaired", "captured", "vanished", "kept"]
Repair = Literal["select", "loop", "number", "check", "message", "constant", "ahead"]

_REPAIRS: dict[str, Repair] = {
    **dict.fromkeys(("where", "connect", "negate", "surely"), "select"),
    **dict.fromkeys(("lift", "apply"), "number"),
    "repeat": "loop",
    "guard": "check",
    "write": "message",
    "ahead": "constant",  # unless the read has variants
}
"""By the runtime's entry point."""
_NAMELESS = "___stack"
"""Dynamo's name for an operand that was pending at a break."""
_READS = BreakKind.BRANCH, BreakKind.SCALAR, BreakKind.SIZE
_logger = logging.getLogger("transpile.compile")
_OUTCOMES = {
    "repaired": "is repaired",
    "captured": "is removed by torch's capture flags",
    "vanished": "broke the graph only on the first call",
    "kept": "keeps its graph break",
}
RUNS_EAGERLY = "runs outside the graph, in eager mode"
_IF_EAGER = (
    "nothing, unless the model's work goes on after this call. Then move the call to the end"
)
_IF_INSTALLED = (
    "this line belongs to {package}, and needs no edit. If an argument or a setting of yours leads "
    "to it, change that. Otherwise keep the break, or compile only the submodules around it, with "
    "`inplace=True`"
)
_REGISTER = "register the call as an operator with `transpile.graph.OperatorModule`"
_ADVICE = {
    BreakKind.BRANCH: "choose between both arms with `torch.where`, or decide outside the model",
    BreakKind.SCALAR: "keep the value a tensor, or pass it in as a Python number",
    BreakKind.SIZE: "pad to a fixed size and carry a mask, or pass the size in as an int",
    BreakKind.MESSAGE: "move the message out of the compiled code",
    BreakKind.STORE: "write into the tensor with `copy_`, or store it outside the compiled code",
    BreakKind.OTHER: f"move it out of the compiled code, or {_REGISTER}",
}
_ADVICE_BY_REASON = {
    r"trace the builtin `(?!_?warnings\.)|`__call__` of class `(_FuncPtr|\w+FunctionType|ufunc)`": (
        f"use torch's own function if it has one, or {_REGISTER}"
    ),
    r"Operator `transpile_\S+ output shape depends": (
        "compile with `fullgraph=True`, which traces the operator's data-dependent size as an "
        "unknown, or pad its result to a fixed size"
    ),
    "faster than any repair": "leave it, or compile with `fullgraph=True` if one graph is a must",
    r"` changes from call to call": (
        "keep that value in a tensor, such as a buffer, or use it outside the compiled code"
    ),
}
"""These come before a rule's advice, which is about something else on the same line."""


@dataclass(frozen=True)
class Verdict:
    found: Break
    status: Status
    reason: str = ""
    findings: tuple[Finding, ...] = ()
    obstacle: str = ""
    """Why the read at a kept break is not decided ahead of the graph."""
    inner: Place | None = None
    """For a kept break that only follows from one inside it: where that is."""

    @property
    def advice(self) -> str:
        """What to change by hand, for a break that is kept."""
        if self.status != "kept":
            return ""
        reason = self.reason.partition(" (torch's capture flags")[0]
        reason += self.found.original if self.found.cause in reason else ""
        if RUNS_EAGERLY in reason:
            return _IF_EAGER
        if (package := package_of(self.found.file)) and package != "torch":
            return _IF_INSTALLED.format(package=package)
        for pattern, advice in _ADVICE_BY_REASON.items():
            if self.found.kind is not BreakKind.MESSAGE and re.search(pattern, reason):
                return advice
        rules = ((finding, rule_named(finding.rule)) for finding in self.findings)
        # A last resort takes any read, so its advice says nothing about this one.
        given = (finding.advice or rule.advice for finding, rule in rules if not rule.last_resort)
        return next(filter(None, given), _ADVICE[self.found.kind])

    def __str__(self) -> str:
        text = f"{self.found.file}:{self.found.line} {_OUTCOMES[self.status]}"
        text = f"{text}: {self.reason}" if self.reason else text
        if self.obstacle in self.reason:
            return text
        return f"{text.rstrip('.')}. It is not decided ahead of the graph, since {self.obstacle}"


def _short(place: Place) -> str:
    return f"{os.path.basename(place[0])}:{place[1]}"


@dataclass(frozen=True)
class Handling:
    """What the latest graph that holds a site does with it, and what it reads there."""

    repair: Repair | None = None
    read: Read = Read()


class Ledger:
    """One verdict for each line, in the order in which they were met."""

    def __init__(self) -> None:
        self.verdicts: dict[Place, Verdict] = {}
        self.names = InputNames()
        self._logged: dict[Place, str] = {}
        self._handlings: dict[Place, Handling] = {}
        self._decided: dict[CodeType | None, set[Place]] = {}
        """For each frame, the reads that its graphs have decided ahead."""

    def enter(
        self,
        found: Break,
        status: Status,
        reason: str = "",
        findings: tuple[Finding, ...] = (),
        obstacle: str = "",
    ) -> None:
        """A line is described by its first break, which is that of the code as written."""
        old = self.verdicts.get(found.place)
        new = Verdict(found, status, reason, findings, obstacle if found.kind in _READS else "")
        if old:
            new = replace(new, found=old.found, findings=findings or old.findings)
        if status == "kept" and found.inner:
            reason = f"it follows from the graph break at {_short(found.inner)}"
            new = replace(new, reason=reason, obstacle="", inner=found.inner)
        elif status == "kept" and (caller := new.found.caller or found.caller):
            new = replace(new, reason=f"{reason} (called from {_short(caller)})")
        self.verdicts[found.place] = new

    def change(self, place: Place, status: Status, reason: str = "") -> None:
        if old := self.verdicts.get(place):
            self.enter(old.found, status, reason)

    def note_graph(
        self, frame: CodeType | None, served: Mapping[Place, str], reads: Mapping[Place, Read]
    ) -> None:
        """`served` gives the entry point of each site in a new graph of `frame`."""
        decided = self._decided.setdefault(frame, set())
        for place, entry in served.items():
            read = self.named(reads.get(place, Read()), frame)
            repair = "ahead" if read.variants else _REPAIRS.get(entry)
            self._handlings[place] = Handling(repair, read)
            (decided.add if read.variants else decided.discard)(place)
        # Variants belong to the frame, and this one may not reach every site.
        count = max((read.variants for read in reads.values()), default=0)
        for place in decided:
            if 0 < (read := self._handlings[place].read).variants < count:
                self._handlings[place] = Handling("ahead", read._replace(variants=count))

    def named(self, read: Read, frame: CodeType | None) -> Read:
        inputs = [self.names.within(f"`{name}`", frame).strip("`") for name in read.inputs]
        if any(name.startswith(_NAMELESS) for name in inputs):
            inputs = []
        obstacle = self.names.within(read.obstacle, frame)
        return read._replace(inputs=tuple(sorted(inputs)), obstacle=obstacle)

    def handlings(self) -> dict[Place, Handling]:
        """A break that is not repaired has none, whatever an earlier graph did there."""
        return self._handlings | {
            place: Handling(read=Read(obstacle=verdict.obstacle))
            for place, verdict in self.verdicts.items()
            if verdict.status in ("kept", "captured")
        }

    def log_news(self) -> None:
        """For the end of a call. Until then, a verdict may be only what is being tried."""
        for place, verdict in self.verdicts.items():
            if self._logged.get(place) != str(verdict):
                self._logged[place] = str(verdict)
                _logger.info("%s", verdict)

    def places(self, status: Status) -> set[Place]:
        return {place for place, verdict in self.verdicts.items() if verdict.status == status}
