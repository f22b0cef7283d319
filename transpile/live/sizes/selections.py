"""Makes each selection inside an arm choose nothing when that arm is not taken."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from transpile.runtime._private import hooks, nodes, terms
from transpile.runtime._private.operators import NAMESPACE
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._stand_ins import carried_by


def _positions_if(mask: torch.Tensor, taken: torch.Tensor) -> torch.Tensor:
    if not taken.is_cpu:
        mask = mask.logical_and(taken.to(mask.device))
    elif not taken:  # A search would wait for the device.
        return mask.new_empty(mask.dim(), 0, dtype=torch.int64)
    return mask.nonzero().t().contiguous()


def _fake_positions(mask: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return mask.new_empty(mask.dim(), torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_library.define(
    "positions_if(Tensor mask, Tensor taken) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.dynamic_output_shape, torch.Tag.pt2_compliant_tag),
)
_library.impl("positions_if", _positions_if, "CompositeExplicitAutograd")
torch.library.register_fake(f"{NAMESPACE}::positions_if", _fake_positions, lib=_library)

POSITIONS_IF = getattr(torch.ops, NAMESPACE).positions_if.default
"""The transpose of `mask.nonzero()`, or no positions unless `taken`."""


@dataclass
class Selections:
    """Those of one arm."""

    taken: Term
    """Also false if an arm around it is not taken."""
    positions: dict[tuple[Node, int], Term] = field(default_factory=dict)
    """By a mask and its version."""


@contextlib.contextmanager
def only_if(trace: Trace, taken: Term) -> Iterator[Selections]:
    arms = _arms(trace)
    if trace.is_first("selections"):
        hooks.rewrite_operations(trace, _rewrite)
    arms.append(Selections(torch.logical_and(taken, arms[-1].taken) if arms else taken))
    try:
        yield arms[-1]
    finally:
        arms.pop()


def _arms(trace: Trace) -> list[Selections]:
    return trace.shared("arms with selections", list[Selections])


def _rewrite(trace: Trace, operation: Operation) -> Operation:
    args, name = operation.args, operation.name
    if not (_arms(trace) and args and _is_plain(args[0])) or any(map(carried_by, operation.terms)):
        return operation
    if name in ("argwhere", "nonzero", "where") and len(operation.terms) == len(args) == 1:
        if operation.kwargs.keys() - {"as_tuple"}:
            return operation
        is_tuple = name == "where" or operation.kwargs.get("as_tuple")
        return Operation.call("unbind" if is_tuple else "t", _search(trace, args[0]))
    if name == "masked_select" and len(args) == 2 and _is_mask(args[1]):
        is_alike = all(map(nodes.is_same_size, args[0].example.shape, args[1].example.shape))
        is_alike = is_alike and args[0].example.dim() == args[1].example.dim()
        return (
            _by_positions(trace, Operation(operator.getitem, args, {})) if is_alike else operation
        )
    is_fill = name == "setitem" and not _is_plain(args[2])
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
        known[key] = _search(trace, mask)
    parts[at : at + 1] = map(trace.term, trace.items(trace.emit("unbind", known[key])))
    return Operation.call(lookup.target, tensor, tuple(parts), *stored)


def _is_plain(part: Any) -> bool:
    """Whether it is a dense tensor with a dimension."""
    return terms.is_tensor(part) and nodes.is_plain_example(part.example) and part.example.dim() > 0


def _is_mask(part: Any) -> bool:
    return _is_plain(part) and part.example.dtype == torch.bool


def _search(trace: Trace, mask: Term) -> Term:
    source = mask.detach() if mask.example.requires_grad else mask
    return trace.term(trace.emit(POSITIONS_IF, source, _arms(trace)[-1].taken))
