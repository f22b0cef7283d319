"""Joins what two arms return and store into one value that a predicate selects."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from transpile.runtime._private import nodes, values
from transpile.runtime._private.arms import Arm, Attribute, Slot
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import ABSENT, Value
from transpile.runtime._refusal import Refusal


class Selection(NamedTuple):
    node: Node
    is_parameter: bool


class Merger:
    def __init__(self, trace: Trace, predicate: Value) -> None:
        self._trace, self._predicate = trace, predicate
        self.selections: list[Selection] = []
        self.cached: list[Node] = []
        """Tensors that are stored whichever arm is taken."""
        self._merged: dict[tuple[Value, Value], Value] = {}

    def merge(self, first: Value, second: Value, what: str) -> Value:
        """`what` names the value in a refusal."""
        if (first, second) not in self._merged:  # what both arms share stays shared
            self._merged[first, second] = self._merge(first, second, what)
        return self._merged[first, second]

    def merge_stores(self, then: Arm, otherwise: Arm, caches: Collection[str]) -> None:
        orders = [
            [slot for slot in arm.stores if self._is_new_key(slot)] for arm in (then, otherwise)
        ]
        if orders[0] != orders[1] and set(orders[0]) == set(orders[1]):
            raise Refusal("the arms add keys to a dict in different orders")
        merged = {}
        for slot in then.stores | otherwise.stores:
            if slot in then.stores and slot in otherwise.stores:
                merged[slot] = self.merge(then.stores[slot], otherwise.stores[slot], _name(slot))
                continue
            old, new = slot.load(self._trace), (then.stores | otherwise.stores)[slot]
            if old is ABSENT:
                merged[slot] = _as_cache(slot, new, caches)
                self.cached += [values.node_of(new)] if values.is_tensor(new) else []
            elif not _is_same(old, new):
                pair = (new, old) if slot in then.stores else (old, new)
                merged[slot] = self.merge(*pair, _name(slot))
        for slot, value in merged.items():
            slot.store(self._trace, value)

    def _is_new_key(self, slot: Slot) -> bool:
        return not isinstance(slot, Attribute) and slot.load(self._trace) is ABSENT

    def _merge(self, first: Value, second: Value, what: str) -> Value:
        if _is_same(first, second):
            return first
        if values.is_tensor(first) and values.is_tensor(second):
            return self._select(first, second, what)
        trace, kind = self._trace, values.type_of(first) or object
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

    def _merge_items(self, first: Value, second: Value, what: str) -> list[Value]:
        ours, theirs = self._trace.items(first), self._trace.items(second)
        if len(ours) != len(theirs):
            raise Refusal(f"the arms differ in the length of {what}")
        return [self.merge(a, b, what) for a, b in zip(ours, theirs, strict=True)]

    def _select(self, first: Value, second: Value, what: str) -> Value:
        trace, kinds = self._trace, {values.type_of(first), values.type_of(second)}
        a, b = values.example(first), values.example(second)
        if not kinds <= {torch.Tensor, torch.nn.Parameter}:
            raise Refusal(f"{what} is of a tensor subclass")
        if difference := _difference(a, b):
            raise Refusal(f"the arms differ in the {difference} of {what}")
        predicate = self._predicate
        if values.example(predicate).device != a.device:
            predicate = trace.emit("to", predicate, a.device)
        with self._keeping_gradients([tensor for tensor in (a, b) if tensor.requires_grad]):
            selected = trace.emit(torch.where, predicate, first, second)
        if not nodes.same_strides(values.example(selected), torch.empty_like(a)):
            raise Refusal(f"selecting would change the strides of {what}")
        self.selections.append(Selection(values.node_of(selected), torch.nn.Parameter in kinds))
        return selected

    def _keeping_gradients(
        self, tracked: list[torch.Tensor]
    ) -> contextlib.AbstractContextManager[None]:
        """Under `no_grad`, merely choosing a parameter does not detach it."""
        if torch.is_grad_enabled() or not tracked:
            return contextlib.nullcontext()
        if not all(tensor.is_leaf and not nodes.is_view(tensor) for tensor in tracked):
            raise Refusal("gradients are off, but an arm gives a tensor that has them")
        return self._trace.gradients_on()


def _name(slot: Slot) -> str:
    return f"`{slot.label}`"


def _as_cache(slot: Slot, value: Value, caches: Collection[str]) -> Value:
    is_declared = isinstance(slot, Attribute) and slot.label in caches
    if values.is_tensor(value):
        is_inert = not any(map(_is_parameter, _inputs_behind(values.node_of(value))))
        is_inert &= not values.example(value).requires_grad
    else:
        is_inert = values.as_immutable(value) is not ABSENT
    if not (is_declared and is_inert):
        raise Refusal(f"only one arm creates {_name(slot)}")
    return value


def _inputs_behind(node: Node) -> set[Node]:
    found, stack = {node}, [node]
    while stack:
        sources = set(stack.pop().all_input_nodes) - found
        found |= sources
        stack += sources
    return {source for source in found if not nodes.is_call(source)}


def _is_parameter(node: Node) -> bool:
    return isinstance(nodes.example(node), torch.nn.Parameter)


def _is_same(first: Value, second: Value) -> bool:
    if values.have_one_source(first, second):
        return True
    if values.is_tensor(first) and values.is_tensor(second):
        # As after `x.to(x.device)`. With gradients, one of the two has passed a gate.
        tensor = values.example(first)
        return tensor is values.example(second) and not tensor.requires_grad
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
