"""What a pipeline did to one graph."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class PassReport:
    name: str
    runs: int = 0
    rewrites: int = 0
    nodes_removed: int = 0
    """Less those that it added."""
    seconds: float = 0.0


@dataclass(frozen=True)
class Report:
    """A node is a call, in the graph or in a branch or loop of it."""

    passes: tuple[PassReport, ...]
    nodes_before: int
    nodes_after: int
    rounds: int
    converged: bool
    """False if the last round that was allowed still changed something."""

    def __str__(self) -> str:
        width = max(len(name) for name in ("Pass", *(one.name for one in self.passes)))
        lines = [f"{'Pass':{width}}  Runs  Rewrites   Nodes       ms"]
        lines += [
            f"{one.name:{width}}  {one.runs:4}  {one.rewrites:8}  {-one.nodes_removed:+6}"
            f"  {one.seconds * 1e3:7.1f}"
            for one in self.passes
        ]
        rounds = f"{self.rounds} round{'s' * (self.rounds != 1)}"
        ending = "" if self.converged else ", the limit; the graph was still changing"
        lines.append(f"{self.nodes_before} nodes became {self.nodes_after} in {rounds}{ending}.")
        return "\n".join(lines)
