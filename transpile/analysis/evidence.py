"""What a rewrite goes by: a run that showed the graph breaks, or guesses from the source.

Facts say whether an edit is legal, and always hold. Heuristics say whether it is worthwhile. Each
is phrased as an objection and asked through `Evidence.guess`, so none can overrule a run.
"""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from transpile.analysis import marks
from transpile.observations import Observation

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Evidence(ABC):
    observations: Collection[Observation] = ()

    @abstractmethod
    def guess(self, heuristic: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        """The objection of `heuristic`, or None where a run outweighs it."""

    def within(self, node: ast.AST) -> Evidence:
        """The evidence for a function or a statement that stands where this holds."""
        if marks.has(node, marks.Mark.TRACED):
            return Measured()
        return Guessed() if marks.has(node, marks.Mark.UNREPAIRED) else self


@dataclass(frozen=True)
class Guessed(Evidence):
    """For `fix`, `check` and the import hook."""

    lists_skipped: bool = False
    """Whether a site gets a finding even if its function seems never to be compiled."""

    def guess(self, heuristic: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return heuristic(*args, **kwargs)


@dataclass(frozen=True)
class Measured(Evidence):
    """For `compile`, `export`, `explain` and `fix --from`, in the functions that broke."""

    observations: Collection[Observation] = ()

    def guess(self, heuristic: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> None:
        return None
