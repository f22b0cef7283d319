"""Merges what two arms return and store, with one `torch.where` for each tensor."""

from __future__ import annotations

import contextlib
import functools
import re
from dataclasses import replace

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from transpile.runtime._export import cond_fallback
from transpile.runtime._graph import deferred_stores, node_tags, traced_numbers
from transpile.runtime._operators import audit
from transpile.runtime._private import breaks, nodes, surroundings, terms, values
from transpile.runtime._private.arms import Arm, Attribute, Slot
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import ABSENT, Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import DTYPES, Number, carried_by, carried_in, optional_in
from transpile.runtime._symbolic import dispatch, growing_lists, optional_tensors


class Merger:
    def __init__(self, trace: Trace, taken: tuple[Value, Value], written: list[Node]) -> None:
        """`written` are the outer tensors of which the arms have worked on copies."""
        self._trace, self._taken, self._predicate = trace, taken, taken[0]
        self._written, self._is_storing = written, False
        self.selects: dict[Node, bool] = {}
        """Those between tensors, and whether each may give a parameter."""
        self.has_unequal_sizes = False
        self._merged: dict[tuple[Value, Value], Value] = {}

    def merge(self, first: Value, second: Value, what: str) -> Value:
        """`what` names the value in a refusal."""
        if (first, second) not in self._merged:  # what both arms share stays shared
            self._merged[first, second] = self._merge(first, second, what)
        return self._merged[first, second]

    def merge_stores(self, then: Arm, otherwise: Arm) -> None:
        for owner in then.appended | otherwise.appended:
            added = [arm.appended.get(owner, []) for arm in (then, otherwise)]
            merge = functools.partial(self.merge, what="an item of a list")
            growing_lists.merge(self._trace, owner, added, merge)
        orders = [
            [slot for slot in arm.stores if self._is_new_key(slot)] for arm in (then, otherwise)
        ]
        if orders[0] != orders[1] and set(orders[0]) == set(orders[1]):
            raise Refusal("the arms add keys to a dict in different orders")
        merged = {}
        for slot in then.stores | otherwise.stores:
            stored = [arm.stores.get(slot, ABSENT) for arm in (then, otherwise)]
            self._is_storing = not (isinstance(slot, Attribute) and slot.is_variable)
            if surroundings.is_exporting(self._trace):
                self._check_not_state(slot, stored)
            try:
                merged[slot] = self._merge_store(slot, stored)
            except Refusal:
                made = [value for value in stored if value is not ABSENT]
                is_written = any(map(self._is_written, made))
                if is_written or not deferred_stores.is_possible(self._trace, slot, made):
                    raise
                for when, value in zip(self._taken, stored, strict=True):
                    if value is not ABSENT:
                        deferred_stores.add(self._trace, when, slot, value)  # type: ignore[arg-type]
        for slot, value in merged.items():
            if value is not ABSENT:
                slot.store(self._trace, value)

    def _check_not_state(self, slot: Slot, stored: list[Value]) -> None:
        if not surroundings.outlives_export(self._trace, slot.owner):
            return
        old = slot.load(self._trace)
        if not all(new is ABSENT or (old is not ABSENT and _is_same(old, new)) for new in stored):
            name = re.sub(r"^`\['(\w+)'\]`$", r"`\1`", _name(slot))  # a buffer is a dict's entry
            raise Refusal(f"an arm stores {name}, which an exported program would not keep")

    def _merge_store(self, slot: Slot, stored: list[Value]) -> Value:
        """What to store, or ABSENT if the write changes nothing."""
        first, second = stored
        if first is not ABSENT and second is not ABSENT:
            return self.merge(first, second, _name(slot))
        if deferred_stores.is_undecided(self._trace, slot):
            raise Refusal(f"only one arm sets {_name(slot)}, and so did an earlier one")
        old, new = slot.load(self._trace), second if first is ABSENT else first
        if old is ABSENT and not self._is_storing:
            old = optional_tensors.unbound(self._trace, new)
        if old is ABSENT:
            raise Refusal(f"only one arm creates {_name(slot)}")
        if _is_same(old, new):
            return ABSENT
        return self.merge(*((old, new) if first is ABSENT else (new, old)), _name(slot))

    def _is_written(self, value: Value) -> bool:
        storages = audit.storages_of([values.node_of(value)]) if values.is_tensor(value) else set()
        return bool(storages & audit.storages_of(self._written))

    def _is_new_key(self, slot: Slot) -> bool:
        return not isinstance(slot, Attribute) and slot.load(self._trace) is ABSENT

    def _merge(self, first: Value, second: Value, what: str) -> Value:
        trace, kind = self._trace, values.type_of(first) or object
        if values.have_one_source(first, second):
            return first
        if not self._is_storing and optional_tensors.can_merge(trace, (first, second)):
            select = functools.partial(self._merge_tensors, what=what)
            pair = first, second
            return optional_tensors.merge(trace, self._taken, pair, select, self._written)
        if optional_in(first) or optional_in(second):
            raise Refusal(f"the arms differ in {what}, which is not a tensor in both")
        if values.is_tensor(first) and values.is_tensor(second):
            return self._merge_tensors(first, second, what)
        if _is_same(first, second):
            return first
        if all(values.type_of(v) in DTYPES or values.is_plain_tensor(v) for v in (first, second)):
            return self._select_number(first, second, what)
        if kind is values.type_of(second):
            is_private = values.is_from_arm(first) and values.is_from_arm(second)
            if kind is tuple or kind is torch.Size or (kind is list and is_private):
                return trace.call(kind, values.tuple_of(self._merge_items(first, second, what)))
            if issubclass(kind, tuple) and hasattr(kind, "_fields"):
                return trace.call(trace.call(type, first), *self._merge_items(first, second, what))
            if kind is dict and is_private:
                pairs = [
                    values.tuple_of([values.tuple_of(list(pair)) for pair in trace.entries(side)])
                    for side in (first, second)
                ]
                return trace.call(dict, self.merge(pairs[0], pairs[1], what))
        raise Refusal(f"the arms differ in {what}, which is not a tensor in both")

    def _merge_tensors(self, first: Value, second: Value, what: str) -> Value:
        if carried_in(first) or carried_in(second):
            raise Refusal(f"{what} holds masked rows")
        if values.example(first) is values.example(second):
            for outer in self._written:  # as after `x += 1`
                if nodes.example(outer) is values.example(first):
                    return self._trace.value(terms.of(outer))
        if _is_same(first, second) and not self._is_written(first):
            return first
        return self._select(first, second, what)

    def _select_number(self, first: Value, second: Value, what: str) -> Value:
        """One of the two may be a 0-d tensor."""
        trace, predicate = self._trace, self._trace.term(self._predicate)
        dispatch.check_surroundings(trace)
        sides = first, second
        held = (getattr(carried_by(term), "carrier", term) for term in map(trace.term, sides))
        like = traced_numbers.leading([predicate, *filter(terms.is_tensor, held)])
        if like is not predicate:
            predicate = predicate.to(like.example.device)
        pair = [self._as_number(value, side, what, like) for side, value in enumerate(sides)]
        number = traced_numbers.select(predicate, *pair)
        if number.tensor_dtype is None:
            node_tags.mark_as_select(number.carrier.node)
        return trace.run(replace(number, sites=number.sites | {breaks.site_of(trace)}).stand_in())

    def _as_number(self, value: Value, side: int, what: str, like: terms.Term) -> Number:
        trace = self._trace

        def gated(tensor: terms.Term) -> terms.Term:  # gates go with a select between tensors
            pair = [trace.value(tensor), trace.value(torch.zeros_like(tensor.detach()))]
            return trace.term(self._select(pair[side], pair[1 - side], what))

        if not values.is_tensor(value):
            number = traced_numbers.of(trace.term(value), like)
            return replace(number, carrier=gated(number.carrier)) if number.tensor_dtype else number
        is_float = values.example(value).dtype in (torch.float32, torch.float64)
        if self._is_storing or carried_in(value) or values.example(value).dim() or not is_float:
            raise Refusal(f"the arms differ in {what}, which is not a tensor in both")
        number = traced_numbers.of_tensor(gated(trace.term(value)))
        return traced_numbers.on_device(number, like.example.device)

    def _merge_items(self, first: Value, second: Value, what: str) -> list[Value]:
        ours, theirs = self._trace.items(first), self._trace.items(second)
        if len(ours) != len(theirs):
            raise Refusal(f"the arms differ in the length of {what}")
        return [self.merge(a, b, what) for a, b in zip(ours, theirs, strict=True)]

    def _select(self, first: Value, second: Value, what: str) -> Value:
        if not (values.is_plain_tensor(first) and values.is_plain_tensor(second)):
            raise Refusal(f"{what} is of a tensor subclass")
        if self._needs_cond(values.example(first), values.example(second)):
            self.has_unequal_sizes = True
            chosen = self._trace.emit(cond_fallback.of_either_size, self._predicate, first, second)
        else:
            chosen = self._where(first, second, what)
        select = values.node_of(chosen)
        node_tags.mark_as_select(select)
        self.selects[select] = torch.nn.Parameter in map(values.type_of, (first, second))
        return chosen

    def _where(self, first: Value, second: Value, what: str) -> Value:
        trace, predicate = self._trace, self._predicate
        a, b = values.example(first), values.example(second)
        if difference := _difference(a, b):
            raise Refusal(f"the arms differ in the {difference} of {what}")
        if values.example(predicate).device != a.device:
            predicate = trace.emit("to", predicate, a.device)
        # Under `no_grad`, merely choosing a parameter does not detach it.
        tracked = [] if torch.is_grad_enabled() else [t for t in (a, b) if t.requires_grad]
        if not all(tensor.is_leaf and not nodes.is_view(tensor) for tensor in tracked):
            raise Refusal("gradients are off, but an arm gives a tensor that has them")
        with trace.gradients_on() if tracked else contextlib.nullcontext():
            chosen = trace.emit(torch.where, predicate, first, second)
        if not nodes.same_strides(values.example(chosen), torch.empty_like(a)):
            raise Refusal(f"`torch.where` would change the strides of {what}")
        return chosen

    def _needs_cond(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        """Only an export takes a size that depends on data rather than a break."""
        return (
            surroundings.is_exporting(self._trace)
            and not surroundings.is_in_transform(self._trace)
            and (a.dim(), a.dtype, a.device) == (b.dim(), b.dtype, b.device)
            and a.layout == b.layout == torch.strided
            and (
                not all(map(nodes.is_same_size, a.shape, b.shape)) or _difference(a, b) == "strides"
            )
        )


def _name(slot: Slot) -> str:
    return "a variable" if isinstance(slot, Attribute) and slot.is_variable else f"`{slot.label}`"


def _is_same(first: Value, second: Value) -> bool:
    if values.have_one_source(first, second):
        return True
    if values.is_tensor(first) and values.is_tensor(second):
        # As after `x.to(x.device)`. With gradients, one of the two has passed a gate.
        tensor = values.example(first)
        return tensor is values.example(second) and not tensor.requires_grad
    if carried_in(first) or carried_in(second):
        return carried_in(first) is carried_in(second)
    if values.is_symbol(first) and values.is_symbol(second):
        a, b = values.example(first), values.example(second)
        return type(a) is type(b) and guard_or_false(a == b)
    a, b = values.as_immutable(first), values.as_immutable(second)
    return a is not ABSENT and type(a) is type(b) and repr(a) == repr(b)


def _difference(a: torch.Tensor, b: torch.Tensor) -> str | None:
    if a.layout != torch.strided or b.layout != torch.strided or a.is_nested or b.is_nested:
        return "layout"
    if a.dim() != b.dim() or not all(
        guard_or_false(m == n) for m, n in zip(a.shape, b.shape, strict=True)
    ):
        return "shape"
    if a.dtype != b.dtype or a.is_quantized:
        return "dtype"
    if a.device != b.device:
        return "device"
    # A dense copy allows every view that the original does, if its dimensions are in that order.
    return None if nodes.same_strides(torch.empty_like(a), torch.empty_like(b)) else "strides"
