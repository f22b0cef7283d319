"""The kind of a value that is one of several, such as what a helper or a `where` gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from transpile.analysis.annotations import Kind


@dataclass(frozen=True)
class Result:
    kind: Kind
    items: tuple[Result, ...] = ()
    """For a tuple, its items."""
    is_number: bool = False


def merged(options: Sequence[Result], varies: bool) -> Result:
    """One of `options`. If the choice `varies` with a tensor, so does a number among them."""
    kind = max((option.kind for option in options), default=Kind.STATIC)
    has_number = any(option.is_number for option in options)
    if varies and (has_number or (len(options) > 1 and kind is Kind.STATIC)):
        kind = max(kind, Kind.SCALAR)
    items: tuple[Result, ...] = ()
    if len({len(option.items) for option in options}) == 1:
        columns = zip(*(option.items for option in options), strict=True)
        items = tuple(merged(column, varies) for column in columns)
    return Result(kind, items, has_number)


def or_else(result: Result, guess: Kind) -> Result:
    """`result`, with `guess` wherever it says nothing."""
    items = tuple(or_else(item, guess) for item in result.items)
    return Result(guess if result.kind is Kind.UNKNOWN else result.kind, items, result.is_number)
