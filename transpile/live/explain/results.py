"""What `explain` found out about one model. The JSON report has these field names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from transpile.live.explain.places import Place
from transpile.live.patches import Change
from transpile.live.verdicts import Repair, Status
from transpile.observations import BreakKind


@dataclass(frozen=True)
class GraphBreak:
    place: Place
    function: str
    kind: BreakKind
    cause: str
    """In torch's words."""
    tensors: tuple[str, ...]
    status: Status
    reason: str = ""
    advice: str = ""
    repair: Repair | None = None
    """None if the break stays, or if the runtime has no part in removing it."""
    inputs: tuple[str, ...] = ()
    """The arguments, buffers and small parameters that determine what it reads."""
    obstacle: str = ""
    """Why what it reads cannot be decided ahead of the graph."""
    has_symbols: bool = False
    """Whether the graph takes it as a SymInt."""
    variants: int = 0
    """How many graphs its frame has compiled for different outcomes, if it is decided ahead."""
    caused_by: Place | None = None
    """For a kept break that only follows from another: where that is."""


@dataclass(frozen=True)
class Check:
    """How one part of the repaired model's behaviour compared with eager mode."""

    status: Literal["matched", "differed", "skipped"]
    detail: str
    also_without_repairs: bool = False
    """Whether plain `torch.compile` differs from eager mode too."""


@dataclass(frozen=True)
class Branch:
    """How often the inputs made a condition true, and false."""

    place: Place
    true: int
    false: int


@dataclass(frozen=True)
class FailedGuard:
    place: Place
    """Where the value was read. For torch's global state, where the frame begins."""
    subject: str
    """What changed, in words."""
    old: str | None
    new: str | None
    """At the first failure. Both are None if they are not known."""
    failures: int


@dataclass(frozen=True)
class RecompiledFrame:
    place: Place
    function: str
    resumes: bool
    """Whether `place` is a break after which the function goes on, and not its first line."""
    compilations: int
    limit: int | None
    """The recompile limit, if it was hit."""
    guards: tuple[FailedGuard, ...]


@dataclass(frozen=True)
class Compilations:
    count: int
    """Of all frames, with the first of each."""
    recompiled: tuple[RecompiledFrame, ...]
    """The worst first."""

    @property
    def limits_hit(self) -> int:
        return sum(frame.limit is not None for frame in self.recompiled)


@dataclass(frozen=True)
class CompilationCounts:
    calls: int
    before: Compilations
    after: Compilations

    @property
    def sides(self) -> dict[str, Compilations]:
        return {"before": self.before, "after": self.after}


@dataclass(frozen=True)
class Timing:
    """In milliseconds a call. Half of the rounds lie between `low` and `high`."""

    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Latency:
    before: Timing
    after: Timing
    rounds: int
    backward: bool


@dataclass(frozen=True)
class Operation:
    name: str
    inputs: tuple[int, ...]
    """The earlier operations that it reads."""
    modules: tuple[str, ...]
    """The modules that it ran in, outermost first."""
    shape: str


@dataclass(frozen=True, eq=False)
class RecordedGraph:
    """One graph."""

    operations: tuple[Operation, ...]
    end: Place | None
    """The break that cut it short."""


@dataclass(frozen=True)
class Explanation:
    name: str
    backend: str
    calls: int
    breaks: tuple[GraphBreak, ...]
    before: tuple[RecordedGraph, ...]
    """The graphs that ran, in order, in the call that was most broken."""
    after: tuple[RecordedGraph, ...]
    checks: dict[str, Check]
    """For outputs, gradients, state and messages."""
    branches: tuple[Branch, ...]
    rewrites: dict[Place, Change]
    latency: Latency | None
    compilations: CompilationCounts
