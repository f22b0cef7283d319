"""Indexing by a traced number, as a lookup that stays in the graph."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import guard_or_false

from transpile.runtime._effects import runtime_checks
from transpile.runtime._graph import node_tags, traced_numbers
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import breaks, nodes, surroundings, terms
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Number, Sites, carried_by
from transpile.runtime._symbolic import arithmetic


def with_numbers(trace: Trace, operation: Operation) -> Operation:
    """Rewrites `operation` if it indexes by traced numbers."""
    if operation.name == "select" and len(operation.args) == 3:
        tensor, dim, index = operation.args
        leading = [slice(None)] * (dim % tensor.example.dim())
        operation = Operation.call(operator.getitem, tensor, (*leading, index))
    if operation.target not in (operator.getitem, operator.setitem):
        return operation
    tensor, index, *stored = operation.args
    parts = list(index) if isinstance(index, tuple) else [index]
    inside = Operation.call(operator.getitem, index).terms
    traced = [at for at, part in enumerate(parts) if isinstance(carried_by(part), Number)]
    if len(traced) != sum(carried_by(term) is not None for term in inside):
        raise Refusal("a number that was read from a tensor bounds a slice")
    if not traced:
        return operation
    if not terms.is_tensor(tensor) or any(
        terms.is_tensor(part) or isinstance(part, list | tuple | bool) for part in parts
    ):
        raise Refusal("a traced number is one of several advanced indices")
    positions = {
        at: _position(trace, tensor, _dim_of(tensor, parts, at), parts[at]) for at in traced
    }
    if stored:
        return _store(tensor, parts, positions, stored[0])
    result, sites = tensor, frozenset().union(*(carried_by(parts[at]).sites for at in traced))
    for at, position in positions.items():
        result, parts[at] = result.index_select(_dim_of(tensor, parts, at), position), 0
        node_tags.mark_as_item(result.node)
    breaks.when_complete(trace, functools.partial(_check_unwritten, trace, sites, tensor, result))
    return Operation.call(operator.getitem, result, tuple(parts))


def _dim_of(tensor: Term, parts: list[Any], at: int) -> int:
    def count(some: list[Any]) -> int:
        return sum(part is not None and part is not ... for part in some)

    is_after_dots = any(part is ... for part in parts[:at])
    return int(tensor.example.dim() - count(parts[at:]) if is_after_dots else count(parts[:at]))


def _position(trace: Trace, tensor: Term, dim: int, index: Term) -> Term:
    """A 1-d tensor with the index, made safe for any value."""
    number, device = carried_by(index), tensor.example.device
    if not number.carrier.example.is_cpu:  # On the CPU, checking it needs no sync.
        number = traced_numbers.on_device(number, device)
    if (
        number.kind is not int
        or not number.has_one_type
        or not guard_or_false(tensor.example.shape[dim] > 0)
    ):
        raise Refusal("an index is not an int, or a dimension is empty")
    if surroundings.has_entered_inference_mode(trace):
        raise Refusal(
            "torch fails on the views that a lookup needs, under `inference_mode` in a graph"
        )
    position, size = arithmetic.as_int64(trace, number), tensor.size(dim)
    is_outside = (position >= size) | (position < -size)
    sizes = torch.full_like(position, size)
    runtime_checks.run_if(
        trace, is_outside, functools.partial(_look_up, dim), [position, sizes], str(dim)
    )
    return torch.where(is_outside, 0, position % size).to(device)[None]


def _look_up(dim: int, position: int, size: int) -> None:
    index: Any = (*[slice(None)] * dim, position)
    torch.empty(()).expand(*[1] * dim, size)[index]


def _store(tensor: Term, parts: list[Any], positions: dict[int, Term], value: Any) -> Operation:
    (at, position), *others = positions.items()
    is_scalar = not terms.is_tensor(value) or value.example.dim() == 0
    if others or (at and not is_scalar):
        raise Refusal("a store is indexed by a traced number that does not come first")
    if terms.is_tensor(value):
        value = value.to(tensor.example.device, tensor.example.dtype)
    parts[at] = position
    return Operation.call(operator.setitem, tensor, tuple(parts), value)


def _check_unwritten(trace: Trace, sites: Sites, base: Term, copy: Term, _: GraphModule) -> None:
    """The original was a view, and this is a copy."""
    later = nodes.after(copy.node)
    storage = nodes.storage(copy.example)
    views = {copy.node, *(node for node in later if storage in audit.storages_of([node]))}
    last_use = max((user for view in views for user in view.users), default=copy.node)
    written = mutations.written_by_any(node for node in later if node <= last_use)
    is_kept = last_use.op == "output" and surroundings.ends_in_break(trace)
    if is_kept or written & {storage, nodes.storage(base.example)}:
        reason = "an item that a traced number picks would be a copy, and a write could show that"
        breaks.take_back(trace, sites, Refusal(reason))
