"""Memoization that lasts as long as the object that is asked about."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar, cast

_T = TypeVar("_T")


class Memo:
    @cached_property
    def _answers(self) -> dict[object, Any]:
        return {}

    def once(self, question: Callable[..., _T], *args: Hashable) -> _T:
        """`question(self, *args)`, for a search that each site would otherwise repeat."""
        if (key := (question, args)) not in self._answers:
            self._answers[key] = question(self, *args)
        return cast(_T, self._answers[key])
