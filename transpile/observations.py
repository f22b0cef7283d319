"""What a run showed about a line, which outweighs what its source suggests."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class BreakKind(str, enum.Enum):
    """Saved reports hold these values, so they are fixed."""

    BRANCH = "branch"
    """Python asked for the truth of a tensor, or of a number that was read from one."""
    SCALAR = "scalar"
    """A tensor became a Python number or list."""
    SIZE = "size"
    """The size of a result depends on data."""
    MESSAGE = "message"
    """A print, a log line or a warning."""
    STORE = "store"
    """An assignment to an attribute."""
    OTHER = "other"


@dataclass(frozen=True)
class Observation:
    """A graph break at a 1-based line, which may lie anywhere in its statement."""

    line: int
    kind: BreakKind
    tensors: frozenset[str] = frozenset()
    """Variables, such as `flag` and `self.step`, that held a tensor there. It may lack some."""
    is_unrepaired: bool = False
    """Whether the run tried to repair it, and could not."""
    is_decided_ahead: bool = False
    """Whether the run repaired it by deciding it ahead of the graph."""
