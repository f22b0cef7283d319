"""The items of a list that the trace has made, also where some are there only on some calls."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from torch._dynamo import variables
from torch._dynamo.variables.base import ValueMutationNew

from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value


class Item(NamedTuple):
    value: Value
    is_present: Value | None = None
    """A traced bool. None for an item that is there on every call."""


class _Hidden:
    """Takes the place of Dynamo's own items, so that it cannot use them without our knowing."""

    def __init__(self, items: list[Item], refuse: Callable[[], NoReturn]) -> None:
        self.own, self._refuse = items, refuse

    def _used(self, *_: object) -> NoReturn:
        if sys._getframe(1).f_code.co_name == "as_python_constant":  # It asks of any closure.
            raise NotImplementedError
        self._refuse()

    __getattr__ = __len__ = __iter__ = __reversed__ = __contains__ = _used
    __getitem__ = __setitem__ = __delitem__ = __add__ = __radd__ = __mul__ = __rmul__ = _used
    __eq__ = __ne__ = _used


def is_own(value: Value) -> bool:
    """Whether it is a plain list that nothing from before the trace holds."""
    is_list = type(value) is variables.ListVariable
    return is_list and isinstance(value.mutation_type, ValueMutationNew) and not value.source


def is_uncertain(value: Value) -> bool:
    return type(value) is variables.ListVariable and type(vars(value)["items"]) is _Hidden


def of(owner: Value) -> list[Item]:
    return list(owner.items.own) if is_uncertain(owner) else list(map(Item, owner.items))


def extend(trace: Trace, owner: Value, added: list[Item], refuse: Callable[[], NoReturn]) -> None:
    """`refuse` is called at any use that Dynamo makes of a list with an uncertain item."""
    trace.output.side_effects.mutation(owner)
    items = of(owner) + added
    is_certain = all(item.is_present is None for item in items)
    owner.items = [item.value for item in items] if is_certain else _Hidden(items, refuse)
