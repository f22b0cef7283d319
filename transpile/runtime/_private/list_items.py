"""The items of a list that the trace has made, also where some are there only on some calls."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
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
        self._refuse()

    def __iter__(self) -> Iterator[Value]:
        if not sys._getframe(1).f_code.co_name.endswith("s_python_constant"):
            self._refuse()
        return iter([variables.VariableTracker()])  # Dynamo asks that of any closure or tuple.

    __getattr__ = __len__ = __reversed__ = __contains__ = _used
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
    if all(item.is_present is None for item in items):
        owner.items.extend(item.value for item in added)  # in place, since iterators share it
        return
    if not is_uncertain(owner):
        owner.items.append(variables.VariableTracker())  # An iterator can do nothing with this.
    owner.items = _Hidden(items, refuse)


def restorer(owner: Value) -> Callable[[], list[Item]]:
    """Gives what undoes the next calls of `extend`, and returns the items that they added."""
    earlier, length = owner.items, len(of(owner))

    def restore() -> list[Item]:
        added, owner.items = of(owner)[length:], earlier
        if not is_uncertain(owner):
            del earlier[length:]
        return added

    return restore
