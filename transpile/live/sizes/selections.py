"""Makes each selection inside an arm choose nothing when that arm is not taken."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from transpile.live._dynamo import unbacked
from transpile.runtime._private import hooks, nodes, terms
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._stand_ins import carried_by


@dataclass
class Selections:
    """Those of one arm."""

    taken: Term
    """Also false if an arm around it is not taken."""
    masks: set[Node] = field(default_factory=set)
    positions: dict[tuple[Node, int], list[Term]] = field(default_factory=dict)
    """By a mask and its version."""

    def sizes(self) -> set[unbacked.Symbol]:
        return unbacked.symbols_in(
            [nodes.example(one) for mask in self.masks for one in mask.users]
        )


@contextlib.contextmanager
def only_if(trace: Trace, taken: Term) -> Iterator[Selections]:
    arms = _arms(trace)
    if trace.is_first("selections"):
        hooks.rewrite_operations(trace, _rewrite)
    arms.append(Selections(taken & _moved(trace, arms[-1].taken, taken) if arms else taken))
    try:
        yield arms[-1]
    finally:
        inner = arms.pop()
    if arms:
        arms[-1].masks |= inner.masks


def _arms(trace: Trace) -> list[Selections]:
    return trace.shared("arms with selections", list[Selections])


def _rewrite(trace: Trace, operation: Operation) -> Operation:
    args, name = operation.args, operation.name
    if not (_arms(trace) and args and terms.is_tensor(args[0])) or any(
        map(carried_by, operation.terms)
    ):
        return operation
    if name in ("argwhere", "nonzero", "where") and len(operation.terms) == len(args) == 1:
        is_restricted = args[0].node in _arms(trace)[-1].masks
        return (
            operation if is_restricted else replace(operation, args=(_restricted(trace, args[0]),))
        )
    if name == "masked_select" and len(args) == 2:
        return replace(operation, args=(args[0], _restricted(trace, args[1])))
    is_fill = name == "setitem" and not (terms.is_tensor(args[2]) and args[2].example.dim())
    if operation.target in (operator.getitem, operator.setitem) and not is_fill:
        return _by_positions(trace, operation)
    return operation


def _by_positions(trace: Trace, lookup: Operation) -> Operation:
    """A mask is then searched once, for all lookups and stores and for their gradients."""
    tensor, index, *stored = lookup.args
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((at for at, part in enumerate(parts) if not isinstance(part, slice)), 0)
    if not parts or not _is_mask(mask := parts[at]):
        return lookup
    if mask.example.shape != tensor.example.shape[at : at + mask.example.dim()]:
        return lookup  # It raises.
    known, key = _arms(trace)[-1].positions, (mask.node, nodes.version(mask.example))
    if key not in known:
        found = trace.emit("unbind", trace.emit("nonzero", _restricted(trace, mask)), 1)
        known[key] = list(map(trace.term, trace.items(found)))
    parts[at : at + 1] = known[key]
    return Operation.call(lookup.target, tensor, tuple(parts), *stored)


def _is_mask(part: Any) -> bool:
    return terms.is_tensor(part) and part.example.dtype == torch.bool and part.example.dim() > 0


def _restricted(trace: Trace, mask: Term) -> Term:
    arm = _arms(trace)[-1]
    restricted = torch.logical_and(mask, _moved(trace, arm.taken, mask))
    arm.masks.add(restricted.node)
    return restricted


def _moved(trace: Trace, flag: Term, like: Term) -> Term:
    device = like.example.device
    return flag if flag.example.device == device else trace.term(trace.emit("to", flag, device))
