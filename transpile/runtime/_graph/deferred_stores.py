"""Deferred stores: those that `torch.where` cannot make, as of a string, come after the graph.

The graph gives out whether the arm was taken. Nothing else in it may read the attribute.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch.fx import Node

from transpile.runtime._graph import node_tags
from transpile.runtime._private import breaks, frames, hooks, surroundings, values
from transpile.runtime._private.arms import Attribute, Slot
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import ABSENT, Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Rows, carried_in


class Store(NamedTuple):
    when: Value
    slot: Attribute
    value: Value


_Watched = dict[tuple[Value, str], set[breaks.Site]]


def waiting(trace: Trace) -> list[Store]:
    """The stores of the arms that are being traced."""
    return trace.shared("late stores", list[Store])


def is_undecided(trace: Trace, slot: Slot) -> bool:
    return isinstance(slot, Attribute) and (slot.owner, slot.label) in _watched(trace)


def _watched(trace: Trace) -> _Watched:
    return trace.shared("undecided", _Watched)


def is_possible(trace: Trace, slot: Slot, stored: list[Value]) -> bool:
    if not isinstance(slot, Attribute) or slot.is_variable:
        return False
    if not (slot.is_of_older_object or values.is_new_object(slot.owner)):
        return False
    if (earlier := hooks.waiting_store(trace, slot.owner, slot.label)) is not None:
        if surroundings.is_inside_arm(trace):
            return False
        stored = [earlier, *stored]
    return (
        not surroundings.is_in_transform(trace)
        and hooks.can_call_after_graph(trace)
        and all(_can_wait(trace, value) for value in stored)
    )


def _can_wait(trace: Trace, value: Value) -> bool:
    if values.is_tensor(value):
        return not isinstance(carried_in(value), Rows)
    if values.type_of(value) is tuple:
        return all(_can_wait(trace, item) for item in trace.items(value))
    is_plain = values.is_symbol(value) or values.as_immutable(value) is not ABSENT
    return is_plain or (value.source is not None and values.as_object(value) is not ABSENT)


def add(trace: Trace, when: Value, slot: Attribute, value: Value) -> None:
    if not _watched(trace):
        hooks.watch_attributes(trace, functools.partial(_refuse_read, trace))
    _watched(trace).setdefault((slot.owner, slot.label), set()).add(breaks.site_of(trace))
    if (earlier := hooks.waiting_store(trace, slot.owner, slot.label)) is not None:
        # Dynamo would make its store after this one.
        hooks.cancel_waiting_store(trace, slot.owner, slot.label)
        waiting(trace).append(Store(values.constant(True), slot, earlier))
    waiting(trace).append(Store(when, slot, value))


def restrict(trace: Trace, start: int, taken: Value) -> None:
    """The stores from `start` on were made in an arm, and inherit its condition."""
    stores = waiting(trace)
    stores[start:] = [
        store._replace(when=trace.emit(torch.logical_and, taken, store.when))
        for store in stores[start:]
    ]


def schedule(trace: Trace) -> None:
    if surroundings.is_inside_arm(trace):
        return
    for when, slot, value in waiting(trace):
        function = trace.global_variable(frames.traced_globals(), store_if.__name__)
        place = values.constant(slot.label), values.constant(slot.is_in_instance_dict)
        if values.is_tensor(when):
            when = trace.emit(torch.clone, when)  # its own output, which becomes a bool
            node_tags.mark_as_read(values.node_of(when))
        hooks.call_after_graph(trace, function, slot.owner, when, *place, value)
        trace.shared("stored late", list[Node]).extend(_tensors_in(trace, value))
    waiting(trace).clear()


def stored_tensors(trace: Trace) -> list[Node]:
    return trace.shared("stored late", list[Node])


def _tensors_in(trace: Trace, value: Value) -> list[Node]:
    if values.type_of(value) is tuple:
        return [node for item in trace.items(value) for node in _tensors_in(trace, item)]
    return [values.node_of(value)] if values.is_tensor(value) else []


@frames.never_compiled_alone
def store_if(owner: object, when: object, name: str, is_in_dict: bool, value: object) -> None:
    if when and is_in_dict:
        vars(owner)[name] = value
    elif when:
        object.__setattr__(owner, name, value)


def _refuse_read(trace: Trace, owner: Value, name: str) -> None:
    if sites := _watched(trace).get((owner, name)):
        reason = f"the arms differ in `{name}`, which is no tensor, and later code reads it"
        breaks.take_back(trace, sites, Refusal(reason))
