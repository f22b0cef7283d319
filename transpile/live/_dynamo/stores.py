"""The stores that Dynamo has put off until after a graph. Strict export never makes them."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import ComptimeContext, comptime
from torch.export._trace import _ExportModuleSpecTrackerDict

from transpile.runtime._private import export_capture, releases, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import ABSENT, Value


class Store(NamedTuple):
    name: str
    owner: object
    key: object
    stacks: list[traceback.StackSummary]
    """Of every store into the owner."""


def hooks_for(report: Callable[[list[Store]], None]) -> tuple[Callable[..., None], ...]:
    """A forward pre-hook and a forward hook, both with keywords. They add nothing to a graph."""

    def note_inputs(context: ComptimeContext) -> None:
        trace = _trace_of(context)
        releases.record_stacks_of_stores(trace.output.side_effects)
        given = [*trace.items(trace.argument("args")), *trace.argument("kwargs").items.values()]
        trace.shared("inputs", lambda: [(v, _contents(trace, v)) for v in _within(trace, given)])

    def note_stores(context: ComptimeContext) -> None:
        trace = _trace_of(context)
        report([*_to_older_objects(trace), *_to_inputs(trace)])
        trace.output.register_finalizer_fns.append(export_capture.detach_for_data)
        _keep_checks(trace)

    def before(module: object, args: object, kwargs: object) -> None:
        comptime(note_inputs)

    def after(module: object, args: object, kwargs: object, result: object) -> None:
        comptime(note_stores)

    return before, after


def _keep_checks(trace: Trace) -> None:
    """Strict export drops a `torch._check` of a number that nothing else uses.

    Export has patched this setting for the trace, and will put it back.
    """
    if trace.output.shape_env.deferred_runtime_asserts:
        torch._dynamo.config.do_not_emit_runtime_asserts = False


def _trace_of(context: ComptimeContext) -> Trace:
    return Trace(context._i_will_not_complain_if_bc_breaks_InstructionTranslator(), is_site=False)


def _within(trace: Trace, roots: list[Value]) -> list[Value]:
    """`roots`, and what their lists, dicts and attributes hold."""
    found: dict[int, Value] = {}
    while roots:
        if id(value := roots.pop()) not in found:
            found[id(value)] = value
            roots += _contents(trace, value)
    return list(found.values())


def _contents(trace: Trace, value: Value) -> list[Value]:
    if type(value) is variables.LazyVariableTracker:
        return [value.realize()] if value.is_realized() else []
    held = list(trace.output.side_effects.store_attr_mutations.get(value, {}).values())
    held += releases.built_in_parts(value)
    items = vars(value).get("items", ())
    return [*held, *(items.values() if isinstance(items, dict) else items)]


def _to_inputs(trace: Trace) -> Iterator[Store]:
    """Export hands the model copies of the caller's lists and dicts."""
    returned = set(map(id, _within(trace, [trace.argument("result")])))
    for value, before in trace.shared("inputs", list[Any]):
        if type(value) is variables.LazyVariableTracker or id(value) in returned:
            continue
        now = _contents(trace, value)
        if len(now) != len(before) or not all(map(values.is_same_object, now, before)):
            kind = getattr(values.type_of(value), "__name__", "object")
            yield Store(f"an input {kind}", None, None, _stacks(trace, value))


def _to_older_objects(trace: Trace) -> Iterator[Store]:
    effects = trace.output.side_effects
    for owner in surroundings.changed_objects(trace):
        if values.type_of(owner) is _ExportModuleSpecTrackerDict:  # export's own notes
            continue
        path, real, stacks = owner.source.name, values.as_object(owner), _stacks(trace, owner)
        if isinstance(owner, variables.ConstDictVariable):
            for key in _changed_keys(owner):
                yield Store(values.spelled(f"{path}[{key!r}]"), real, key, stacks)
        elif owner not in effects.store_attr_mutations:
            yield Store(values.spelled(path), real, None, stacks)
        for name, new in effects.store_attr_mutations.get(owner, {}).items():
            if isinstance(owner, variables.CellVariable):
                if not _is_unchanged(owner.pre_existing_contents, new):
                    yield Store("a variable of a closure", None, None, stacks)
            elif isinstance(owner, variables.NewGlobalVariable):
                yield Store(f"`{name}`", None, name, stacks)
            elif not trace.stands_for(new, getattr(real, name, ABSENT)):
                yield Store(values.spelled(f"{path}.{name}"), real, name, stacks)


def _stacks(trace: Trace, owner: Value) -> list[traceback.StackSummary]:
    return trace.output.side_effects.mutation_user_stacks.get(owner, [])  # type: ignore[no-any-return]


def _changed_keys(mapping: Value) -> list[object]:
    before, after = values.entries_before_and_after(mapping)
    return [key for key in before | after if not _is_unchanged(before.get(key), after.get(key))]


def _is_unchanged(old: Value | None, new: Value | None) -> bool:
    if old is None or new is None:
        return False
    constant = values.as_immutable(old.realize())
    return values.is_same_object(old, new) or (
        constant is not ABSENT and values.is_known_to_be(new, constant)
    )
