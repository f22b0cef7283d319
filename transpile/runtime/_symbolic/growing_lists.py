"""Lists that an arm appends to. Each keeps all items, with a flag for those that may be missing.

Its length is then a traced number, its sum leaves the missing items out, and to stack it gives
masked rows. Any other use gives the branches their breaks back.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import NoReturn

import torch

from transpile.runtime._effects import eager_fallback
from transpile.runtime._graph import traced_numbers
from transpile.runtime._private import (
    breaks,
    hooks,
    list_items,
    nodes,
    operand_hooks,
    releases,
    surroundings,
    values,
)
from transpile.runtime._private.list_items import Item
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Number, OptionalTensor, Sites, carried_in, optional_in
from transpile.runtime._symbolic import mask_indexing, optional_tensors

_TAKE_CONDITIONS = {"both", "either", "guard", "holds", "negate", "unless", "when", "where"}
_JOINS = (torch.stack, torch.cat, torch.concat, torch.concatenate)
_UNEVEN = "an arm appends to a list"


def begin(trace: Trace) -> None:
    """Must come before the first arm of a graph."""
    if optional_tensors.is_possible(trace) and trace.is_first("growing lists"):
        hooks.replace_calls(trace, _replace_call)
        operand_hooks.replace_additions(trace, _extended)
        operand_hooks.replace_tested(trace, _truth)


def merge(
    trace: Trace,
    owner: Value,
    added: list[list[Item]],
    merge_values: Callable[[Value, Value], Value],
) -> None:
    """Appends what each of two arms has `added`."""
    merged = []
    for pair in itertools.zip_longest(*added):
        some = next(filter(None, pair))
        if all(item and item.is_present is None for item in pair):
            merged.append(Item(merge_values(pair[0].value, pair[1].value)))
            continue
        sides = [item or Item(_filler(trace, some.value), values.constant(False)) for item in pair]
        flags = [side.is_present or values.constant(True) for side in sides]
        merged.append(Item(merge_values(sides[0].value, sides[1].value), merge_values(*flags)))
    _append(trace, owner, merged)


def _append(trace: Trace, owner: Value, added: list[Item]) -> None:
    sites = _sites([*list_items.of(owner), *added])
    list_items.extend(trace, owner, added, functools.partial(_refuse, trace, sites))


def _filler(trace: Trace, value: Value) -> Value:
    if values.type_of(value) in (int, float):
        return values.constant(0)
    if not values.is_plain_tensor(value) or carried_in(value) or optional_in(value):
        raise Refusal(f"{_UNEVEN} what is neither a number nor a tensor of known size")
    return trace.value(torch.zeros_like(trace.term(value)))


def _sites(items: list[Item]) -> Sites:
    flags = filter(None, (item.is_present for item in items))
    return frozenset().union(*(carried_in(flag).sites for flag in flags))


def _refuse(trace: Trace, sites: Sites) -> NoReturn:
    reason = "later code does more than sum, stack or count its items"
    if surroundings.is_complete(trace):
        reason = "that is returned, stored, or needed after another graph break"
    breaks.take_back(trace, sites, Refusal(f"{_UNEVEN}, and {reason}"))


def _is_ours(trace: Trace, owner: Value) -> bool:
    is_in_arm = surroundings.is_inside_arm(trace) and optional_tensors.is_possible(trace)
    return list_items.is_own(owner) and (is_in_arm or list_items.is_uncertain(owner))


def _extended(trace: Trace, owner: Value, more: Value) -> bool:
    if not _is_ours(trace, owner) or values.type_of(more) not in (list, tuple):
        return False
    is_uncertain = list_items.is_uncertain(more)
    _append(trace, owner, list_items.of(more) if is_uncertain else [*map(Item, trace.items(more))])
    return True


def _replace_call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    owner, method = releases.lookup_of(function) or (None, "")
    if method in ("append", "extend") and len(args) == 1 and not kwargs:
        more = values.tuple_of(args) if method == "append" else args[0]
        return values.constant(None) if _extended(trace, owner, more) else None
    if not args or not list_items.is_uncertain(args[0]):
        return None
    if operand_hooks.runtime_function(function) in _TAKE_CONDITIONS:
        args[0] = _truth(trace, args[0])
        return None
    items, callee = list_items.of(args[0]), operand_hooks.builtin_among(
        function, (len, bool, sum, *_JOINS)
    )
    with breaks.refusing(trace, _sites(items)):
        if callee is bool:
            return _truth(trace, args[0])
        if callee is len:
            flags = _flags(items)
            count = Number(flags.sum(), _sites(items), len(items).bit_length())
            return trace.run(count.stand_in())
        if callee is sum:
            return _summed(trace, items, *args[1:], **kwargs)
        return callee and _joined(trace, callee, items, *args[1:], **kwargs)


def _flags(items: list[Item]) -> Term:
    """For each item, whether it is there."""
    numbers = [item.is_present and carried_in(item.is_present) for item in items]
    like = traced_numbers.leading(number.carrier for number in numbers if number)
    device = like.example.device
    flags = [
        traced_numbers.on_device(one, device) if one else traced_numbers.of(True, like)
        for one in numbers
    ]
    return torch.stack([flag.carrier for flag in flags])


def _truth(trace: Trace, value: Value) -> Value | None:
    if not list_items.is_uncertain(value):
        return None
    items = list_items.of(value)
    if any(item.is_present is None for item in items):
        return values.constant(True)
    return trace.run(Number(_flags(items).any(), _sites(items)).stand_in())


def _summed(trace: Trace, items: list[Item], start: Value | None = None) -> Value:
    """To leave an item out is to add 0."""
    if start and start.source and values.is_tensor(start):
        raise Refusal(f"{_UNEVEN}, whose sum may be the very tensor that it starts from")
    total = start or values.constant(0)
    for value, is_present in items:
        if is_present and values.is_tensor(value):
            flag = carried_in(is_present)
            optional = OptionalTensor(trace.term(value), flag.carrier, 0, flag.sites)
            value = optional_tensors.stand_for(trace, optional)
        total = trace.call(operator.add, total, value)
    return total


def _joined(
    trace: Trace, join: Callable[..., Term], items: list[Item], dim: Value | None = None
) -> Value:
    parts = [trace.term(item.value) for item in items]
    is_plain = all(values.is_plain_tensor(one.value) for one in items)
    if not is_plain or len({part.example.dtype for part in parts}) > 1:
        raise Refusal(f"{_UNEVEN}, whose items are not tensors of one dtype")
    whole, flags = join(parts, values.as_immutable(dim) if dim else 0), _flags(items)
    axis = (values.as_immutable(dim) if dim else 0) % whole.example.dim()
    if all(item.is_present for item in items):
        eager_fallback.run_eagerly_if(trace, ~flags.any())  # torch raises for an empty list
    if join is not torch.stack:
        if any(nodes.example(part.node).dim() != whole.example.dim() for part in parts):
            raise Refusal(f"{_UNEVEN}, whose items differ in rank")
        flags = torch.cat([flags[at].expand(part.size(axis)) for at, part in enumerate(parts)])
    lookup = Operation.call(operator.getitem, whole, (*[slice(None)] * axis, flags))
    return trace.run(mask_indexing.choose(trace, lookup, _sites(items), False).stand_in())
