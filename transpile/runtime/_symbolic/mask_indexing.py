"""`x[mask]` and `y[mask] = rows`, on all rows, so that no size depends on data."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from transpile.runtime._devices import syncs
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import nodes, surroundings, terms
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import DTYPES, Mask, Rows, Sites, carried_by, sites_of


def is_masked_index(index: Any) -> bool:
    return any(map(_is_mask, index if isinstance(index, tuple) else [index]))


def _is_mask(part: Any) -> bool:
    return terms.is_tensor(part) and part.example.dtype == torch.bool


def choose(trace: Trace, operation: Operation, sites: Sites, is_dense: bool) -> Rows:
    """For `tensor[mask]`, where plain indices may stand around the mask."""
    tensor, source, axis = _split(*operation.args)
    sites |= sites_of(operation)
    mask, dims = mask_for(trace, source, sites, is_dense), source.example.dim()
    flat = tensor.flatten(axis, axis + dims - 1) if dims else tensor.unsqueeze(axis)
    rows = Rows(flat, mask, sites | mask.sites, axis)
    return replace(rows, carrier=rows.filled(1))


def distinct(trace: Trace, tensor: Term, sites: Sites, is_sorted: bool) -> Rows:
    """For `unique`: the items that differ from the one before them."""
    items = tensor.flatten().sort()[0] if is_sorted else tensor.flatten()
    is_first = torch.cat([torch.ones_like(items[:1], dtype=torch.bool), items[1:] != items[:-1]])
    return choose(trace, Operation.call(operator.getitem, items, is_first), sites, False)


def places(trace: Trace, tensor: Term, sites: Sites, as_tuple: bool) -> Rows:
    """For `nonzero`."""
    source = tensor if tensor.example.dtype == torch.bool else tensor != 0
    mask, ones = mask_for(trace, source, sites, True), torch.ones_like(source, dtype=torch.int64)
    columns = [(ones.cumsum(dim) - 1).flatten() for dim in range(source.example.dim())]
    table = torch.stack(columns, 1)
    return Rows(table.unbind(1) if as_tuple else table, mask, sites | mask.sites)


def write_back(trace: Trace, operation: Operation, rows: Rows) -> Operation:
    """For `tensor[mask] = rows`."""
    tensor, source, axis = _split(*operation.args[:2])
    if mask_for(trace, source, rows.sites, False) is not rows.mask:
        raise Refusal("masked rows are stored through another mask")
    dims, carrier = source.example.dim(), rows.carrier
    expected = tensor.example.dtype, tensor.example.dim() - dims + 1, axis
    if (carrier.example.dtype, carrier.example.dim(), rows.axis) != expected:
        raise Refusal("masked rows are stored in a tensor of another dtype or rank")
    spread = carrier.unflatten(axis, source.size()) if dims else carrier.squeeze(axis)
    trailing = [None] * (tensor.example.dim() - dims - axis)
    chosen = source.to(tensor.example.device)[(..., *trailing)]
    return Operation.call(operator.setitem, tensor, ..., torch.where(chosen, spread, tensor))


def fill_if(operation: Operation) -> Operation:
    """For `tensor[flag] = value`. Dynamo can do that with any mask but a 0-d one."""
    tensor, flag, value = operation.args
    if terms.is_tensor(value):
        value = value.to(tensor.example.device, tensor.example.dtype)
    filled = tensor.masked_fill(flag.to(tensor.example.device), value)
    return Operation.call(operator.setitem, tensor, ..., filled)


def is_fill_by_flag(operation: Operation) -> bool:
    if operation.target is not operator.setitem or any(map(carried_by, operation.terms)):
        return False
    _, flag, value = operation.args
    is_scalar = value.example.dim() == 0 if terms.is_tensor(value) else type(value) in DTYPES
    return _is_mask(flag) and flag.example.dim() == 0 and is_scalar


def _split(tensor: Term, index: Any) -> tuple[Term, Term, int]:
    """A view of the tensor to which only the mask is left to apply, that mask, and its place."""
    parts = list(index) if isinstance(index, tuple) else [index]
    at = list(map(_is_mask, parts)).index(True)
    before, source, after = parts[:at], parts[at], parts[at + 1 :]
    outer, inner = carried_by(tensor), carried_by(source)
    if outer or inner:  # a choice among rows that were chosen before
        is_same = outer and inner and outer.mask is inner.mask
        if not is_same or before or outer.axis or source.example.dim() != 1:
            raise Refusal("masked rows are indexed by a mask of other rows")
        tensor, source = outer.carrier, inner.carrier & inner.mask.flat
    if tensor.example.layout != torch.strided or not all(map(_is_plain_index, before + after)):
        raise Refusal("a mask is one of several advanced indices, or its tensor is sparse")
    dims = source.example.dim()
    view = tensor[(*before, *[slice(None)] * dims, *after)] if before or after else tensor
    axis = _dims_given_by(before)
    if any(part is ... for part in before):
        axis = view.example.dim() - dims - _dims_given_by(after)
    sizes = view.example.shape[axis : axis + dims]
    if len(sizes) < dims or not all(
        map(guard_or_false, map(operator.eq, sizes, source.example.shape))
    ):
        raise Refusal("a mask does not have the shape of its tensor")
    return view, source, axis


def _dims_given_by(parts: list[Any]) -> int:
    return sum(part is None or isinstance(part, slice) for part in parts)


def _is_plain_index(part: Any) -> bool:
    inside = Operation.call(operator.getitem, part).terms
    is_lookup = isinstance(part, list | tuple | bool)
    return not (is_lookup or any(terms.is_tensor(term) or carried_by(term) for term in inside))


def mask_for(trace: Trace, source: Term, sites: Sites, is_dense: bool) -> Mask:
    """One object for all the masks of a graph that are sure to be equal."""
    syncs.note_read(trace, source.node)
    masks, version = trace.shared("masks", list[Mask]), nodes.version(source.example)
    for mask in masks:
        if mask.version == version and _are_equal(mask.source.node, source.node, mask.flat.node):
            return mask
    if surroundings.has_entered_inference_mode(trace):
        raise Refusal(
            "torch fails on the views that a mask needs, under `inference_mode` in a graph"
        )
    if not guard_or_false(source.example.numel() > 0):
        raise Refusal("a mask may have no elements")
    masks.append(Mask(source, version, source.flatten().clone(), nodes.new_size(), sites, is_dense))
    return masks[-1]


@contextlib.contextmanager
def own_masks(trace: Trace) -> Iterator[None]:
    """An arm's masks may come from its own copies of tensors, so no later code may reuse them."""
    masks = trace.shared("masks", list[Mask])
    count = len(masks)
    yield
    del masks[count:]


def _are_equal(first: Node, second: Node, since: Node, depth: int = 8) -> bool:
    """Whether `second` now holds what `first` did at the node `since`."""
    if first is second:
        later = nodes.after(since)
        return not audit.storages_of([first]) & mutations.written_by_any(later)
    if not (depth and nodes.is_call(first) and first.target == second.target):
        return False
    calls, shapes = audit.calls_of(first), []
    if calls is None or any(audit.is_random(call) or call.written for call in calls):
        return False
    sources: list[list[Node]] = [[], []]
    for node, found in zip((first, second), sources, strict=True):
        shapes.append(repr(torch.fx.map_arg((node.args, node.kwargs), found.append)))
        if any(map(nodes.version, nodes.tensors_in(nodes.example(node)))):
            return False
    start = min(first, second)
    return shapes[0] == shapes[1] and all(
        _are_equal(a, b, start, depth - 1) for a, b in zip(*sources, strict=True)
    )
