"""Traces an arm into the graph, and rolls back its stores to Python objects."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.current_scope_id import current_scope_id, enter_new_scope
from torch._dynamo.side_effects import SideEffects, allow_side_effects_in_hop
from torch.fx import Node

from transpile.runtime._private import (
    hooks,
    list_items,
    logs,
    nodes,
    patches,
    releases,
    unbound_cells,
    values,
)
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import ABSENT, Value
from transpile.runtime._refusal import Refusal

# Dynamo announces these changes before it makes them. Others it announces too late to undo.
_UNDOABLE = {
    *("__setitem__", "add", "discard", "mp_ass_subscript_impl", "setdefault", "update"),
    *("dict_setdefault", "dict_update"),
}
_STORE_OWNERS = (variables.UserDefinedObjectVariable, variables.CellVariable)


@dataclass(frozen=True)
class Attribute:
    owner: Value
    label: str
    kind: object
    """How Dynamo makes the store. None in releases that have one way."""

    def load(self, trace: Trace) -> Value:
        if self.is_variable:
            is_empty = unbound_cells.is_empty(trace, self.owner)
            return ABSENT if is_empty else trace.cell_contents(self.owner)
        found = trace.call(hasattr, self.owner, values.constant(self.label)).as_python_constant()
        return trace.attribute(self.owner, self.label) if found else ABSENT

    @property
    def is_in_instance_dict(self) -> bool:
        return releases.goes_to_instance_dict(self.owner, self.label, self.kind)

    @property
    def is_variable(self) -> bool:
        return isinstance(self.owner, variables.CellVariable)

    @property
    def is_of_older_object(self) -> bool:
        """Whether the owner is an ordinary object from before the trace."""
        return not self.is_variable and values.as_object(self.owner) is not ABSENT

    def store(self, trace: Trace, value: Value) -> None:
        kind = () if self.kind is None else (self.kind,)
        trace.output.side_effects.store_attr(self.owner, self.label, value, *kind)


@dataclass(frozen=True)
class Entry:
    """A key of a dict, or a member of a set."""

    owner: Value
    key: Any

    @property
    def label(self) -> str:
        key = values.as_immutable(self.key.vt)
        return "[...]" if key is ABSENT else f"[{key!r}]"

    def load(self, trace: Trace) -> Value:
        value = self.owner.items.get(self.key, ABSENT)
        return value if value is ABSENT else value.realize()

    def store(self, trace: Trace, value: Value) -> None:
        trace.output.side_effects.mutation(self.owner)
        self.owner.items[self.key] = value


Slot = Attribute | Entry
"""A place that an arm stores to. `load` gives the value there now, or ABSENT."""


@dataclass
class Arm:
    nodes: list[Node] = field(default_factory=list)
    stores: dict[Slot, Value] = field(default_factory=dict)
    appended: dict[Value, list[list_items.Item]] = field(default_factory=dict)
    """By the list from outside it."""
    is_unsafe: bool = False
    """Whether it may run only when it is taken."""


@contextlib.contextmanager
def tracing_arm(trace: Trace, may_advance: Value | None = None) -> Iterator[Arm]:
    """What is traced inside adds its nodes to the graph, and leaves Python state as it was.

    `may_advance` is a generator that the arm may run although it is older.
    """
    with unbound_cells.filled(trace), _tracing(trace, may_advance) as arm:
        yield arm


@contextlib.contextmanager
def _tracing(trace: Trace, may_advance: Value | None) -> Iterator[Arm]:
    arm, journal = Arm(), _Journal(trace.output.side_effects, _iterators_of(may_advance))
    last, state = next(iter(reversed(trace.graph.nodes)), None), _hidden_state(trace)
    entered: list[Any] = []
    hooks.frame_observers(trace).append(entered.append)
    with (
        enter_new_scope(),
        patches.MAY_BREAK.replaced(lambda: False, trace.tx),
        allow_side_effects_in_hop(trace.tx),
        journal.recording(),
        logs.without_fake_errors(),
    ):
        yield arm
    hooks.frame_observers(trace).remove(entered.append)
    if trace.output.side_effects is not journal.effects:
        raise Refusal("an arm calls a higher-order operator")
    if _hidden_state(trace) != state:
        raise Refusal("an arm changes a mode, a hook or Python's random state")
    roots = [trace.tx, getattr(may_advance, "inline_tracer", trace.tx)]
    if not all(any(_descends_from(frame, root) for root in roots) for frame in entered):
        raise Refusal("an arm advances a generator from outside it")
    arm.stores, arm.appended = journal.undo(), journal.undo_appends()
    added = itertools.takewhile(lambda node: node is not last, reversed(trace.graph.nodes))
    arm.nodes += filter(nodes.is_call, added)
    arm.nodes.reverse()


def _iterators_of(generator: Value | None) -> list[Value]:
    """A generator expression is handed its first iterator when it is made."""
    frame = getattr(generator, "inline_tracer", None)
    given = frame.symbolic_locals.items() if frame else ()
    return [value for name, value in given if name in (".0", "implicit0")]


def _hidden_state(trace: Trace) -> tuple[object, ...]:
    """What an arm can change without a store, and without an operator that the audit would see."""
    output = trace.output
    return (
        len(output.random_calls),
        len(output.side_effects.tensor_hooks),
        len(output.root_tx.debug_locals),
        output.shape_env.num_deferred_runtime_asserts,
        len(trace.tx.symbolic_torch_function_state.mode_stack),
        torch.is_grad_enabled(),
        [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")],
    )


def _descends_from(frame: Any, ancestor: Any) -> bool:
    """Only a generator's frame can be older than the arm that runs it."""
    while frame is not None and frame is not ancestor:
        frame = frame.parent
    return frame is ancestor


class _Journal:
    """Lets an arm change older objects, so that it reads its own writes, and can undo that."""

    def __init__(self, effects: SideEffects, exempt: list[Value]) -> None:
        self.effects, self._exempt = effects, exempt
        self._scope = current_scope_id()
        self._attributes: dict[Value, tuple[dict[str, Value] | None, dict[str, Any]]] = {}
        self._containers: dict[Value, tuple[dict[Any, Value], bool]] = {}
        self._lists: dict[Value, Callable[[], list[list_items.Item]]] = {}
        self._methods: list[str] = []
        """The methods of dicts that are being traced."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with (
            patches.STORE.replaced(self._store_attr, self.effects),
            patches.MUTATION.replaced(self._mutation, self.effects),
            patches.DICT_METHOD.replaced(self._noting(patches.DICT_METHOD.current)),
        ):
            yield

    def _noting(self, call: Callable[..., Value]) -> Callable[..., Value]:
        def call_method(owner: Value, tx: Any, name: str, *args: Any, **kwargs: Any) -> Value:
            self._methods.append(name)
            try:
                return call(owner, tx, name, *args, **kwargs)
            finally:
                self._methods.pop()

        return call_method

    def _is_older(self, owner: Value) -> bool:
        if any(owner is value for value in self._exempt):
            return False
        return owner.mutation_type is None or owner.mutation_type.scope <= self._scope

    def _store_attr(self, owner: Value, name: str, *args: Any, **kwargs: Any) -> None:
        if self._is_older(owner) and owner not in self._attributes:
            if not isinstance(owner, _STORE_OWNERS):
                raise Refusal(f"an arm sets `{name}` on a module, a class or a tensor")
            pending = self.effects.store_attr_mutations.get(owner)
            kinds = releases.store_kinds(self.effects).get(owner, {})
            self._attributes[owner] = pending and dict(pending), dict(kinds)
        SideEffects.store_attr(self.effects, owner, name, *args, **kwargs)

    def _mutation(self, owner: Value) -> None:
        caller = sys._getframe(1).f_code
        if self._is_older(owner) and caller is list_items.extend.__code__:
            self._lists.setdefault(owner, list_items.restorer(owner))
        elif self._is_older(owner):
            method = caller.co_name
            if method == "call_method" and isinstance(owner, variables.SetVariable):
                method = "update"  # a set announces all in time, and `undo` sees what it removed
            elif method == "call_method" and self._methods:
                method = self._methods[-1]
            is_plain = type(owner) in (variables.ConstDictVariable, variables.SetVariable)
            if not is_plain or not (method in _UNDOABLE or caller is Entry.store.__code__):
                kind = getattr(values.type_of(owner), "__name__", "object")
                raise Refusal(f"an arm changes a {kind} from outside it")
            was_modified = getattr(owner.mutation_type, "is_modified", True)
            self._containers.setdefault(owner, (dict(owner.items), was_modified))
        SideEffects.mutation(self.effects, owner)

    def undo_appends(self) -> dict[Value, list[list_items.Item]]:
        return {owner: restore() for owner, restore in self._lists.items()}

    def undo(self) -> dict[Slot, Value]:
        """Returns the stores that were undone."""
        stores: dict[Slot, Value] = {}
        for owner, (pending, kinds) in self._attributes.items():
            new_kinds = releases.store_kinds(self.effects).get(owner, {})
            for name, value in self.effects.store_attr_mutations.pop(owner).items():
                if isinstance(value, variables.DeletedVariable):
                    raise Refusal(f"an arm deletes `{name}`")
                if value is not (pending or {}).get(name):
                    stores[Attribute(owner, name, new_kinds.get(name))] = value.realize()
            releases.store_kinds(self.effects)[owner] = kinds
            if pending:
                self.effects.store_attr_mutations[owner] = pending
        for owner, (items, was_modified) in self._containers.items():
            if list(owner.items)[: len(items)] != list(items):
                raise Refusal("an arm removes an entry from a dict or a set")
            is_set = isinstance(owner, variables.SetVariable)
            for key, value in owner.items.items():
                if key not in items or not (is_set or value is items[key]):
                    stores[Entry(owner, key)] = value.realize()
            owner.items.clear()
            owner.items.update(items)
            if not was_modified:
                owner.mutation_type.is_modified = False
        return stores
