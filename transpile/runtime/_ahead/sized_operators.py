"""Decides ahead where an operator reads a size or an index from a tensor, or has a size by data.

The positions of a mask come from the prologue, so no rounding in the graph can change their count.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from transpile.runtime._ahead import decisions, eligibility
from transpile.runtime._graph import original_graphs
from transpile.runtime._private import hooks, nodes, surroundings, terms, values
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue import slicing
from transpile.runtime._prologue.program import Step
from transpile.runtime._prologue.slicing import Slicer
from transpile.runtime._stand_ins import carried_by
from transpile.runtime._symbolic import operand_reads


def begin(trace: Trace) -> None:
    hooks.rewrite_operations(trace, _rewrite, in_subgraphs=True)


def _rewrite(trace: Trace, operation: Operation) -> Operation:
    if any(map(carried_by, operation.terms)) or any(map(_is_subclass, operation.terms)):
        return operation
    if operation.name == "wrapped_item":  # an array's, which has no form for a number
        return operation
    given, is_index = operation, operation.name in ("getitem", "setitem")
    while (operand := operand_reads.first_in(operation)) is not None:
        trace.loses_frame = operation.name == "getitem"  # AOTAutograd fails on a 0-d index
        number = _decided(trace, Operation.call("item", operand))
        if number is None:
            return operation
        operation = operand_reads.substituted(operation, operand, trace.term(number))
    if is_index:
        operation = _with_lists_as_tensors(trace, operation)
    if is_index and operation is not given:
        operation = _selected(trace, operation)
    rewrite = _REWRITES.get(operation.name.removeprefix("_"))
    is_known = rewrite and operation.args and terms.is_tensor(operation.args[0])
    if not (is_known and "out" not in operation.kwargs and _is_torchs(operation)):
        return operation
    if (rewritten := rewrite(trace, operation)) is None:  # type: ignore[misc]
        return operation
    original_graphs.note_operator(trace)
    return rewritten


def _with_lists_as_tensors(trace: Trace, lookup: Operation) -> Operation:
    """torch specializes on each SymInt in a list of positions."""

    def converted(part: Any) -> Any:
        items = part if isinstance(part, list) else []
        symbols = [one.example for one in items if terms.is_term(one)]
        is_ints = all(terms.is_term(one) or type(one) is int for one in items)
        if not (symbols and is_ints and all(isinstance(one, torch.SymInt) for one in symbols)):
            return part
        fills = [trace.emit(torch.full, (), one, dtype=torch.int64, device=device) for one in items]
        return trace.term(trace.emit(torch.stack, fills))

    tensor, index, *stored = lookup.args
    if not (terms.is_tensor(tensor) and slicing.of(trace).program.draws.are_made):
        return lookup
    device, parts = tensor.example.device, index if isinstance(index, tuple) else (index,)
    new = tuple(map(converted, parts))
    is_same = all(map(operator.is_, new, parts))
    return lookup if is_same else Operation.call(lookup.target, tensor, new, *stored)


def _selected(trace: Trace, lookup: Operation) -> Operation:
    """torch specializes on a SymInt in an index, but not in `select`."""
    tensor, index, *stored = lookup.args
    parts = list(index) if isinstance(index, tuple) else [index]
    symbols = [
        at for at, one in enumerate(parts) if terms.is_term(one) and not terms.is_tensor(one)
    ]
    if not symbols or len(symbols) + sum(type(one) in (int, slice) for one in parts) < len(parts):
        return lookup
    shape = tensor.example.shape  # Not every release guards on the bounds.
    if len(parts) > len(shape) or not all(
        -shape[d] <= parts[d].example < shape[d] for d in symbols
    ):
        return lookup
    for dim in reversed(symbols):
        tensor = trace.term(trace.emit("select", tensor, dim, parts.pop(dim)))
    return Operation.call(lookup.target, tensor, (*parts, ...), *stored)


def _is_subclass(term: Term) -> bool:
    return terms.is_tensor(term) and not nodes.is_plain_example(term.example)


def _is_torchs(operation: Operation) -> bool:
    home = str(getattr(operation.target, "__module__", None) or "torch")
    return home.partition(".")[0] in ("torch", "_operator") and "_ops" not in home


def _step(operation: Operation, slicer: Slicer) -> Step:
    sizes = [t.example.shape for t in operation.terms if terms.is_tensor(t)]
    cost = sum(math.prod(map(nodes.likely_size, size)) for size in sizes)
    plain = operation.with_terms(lambda term: term.node)
    return slicer.call(plain.target, plain.args, plain.kwargs, cost)


def _decided(trace: Trace, operation: Operation) -> Value | None:
    device = operation.terms[0].example.device
    return decisions.decide(trace, functools.partial(_step, operation), lambda _: device)


def _nonzero(tensor: torch.Tensor) -> torch.Tensor:
    """A row for each dimension, which is how eager mode lays it out in memory."""
    return tensor.nonzero().t()


def _positions(trace: Trace, mask: Term) -> list[Term] | None:
    """One tensor of indices for each dimension."""
    if not mask.example.dim() or (found := _decided(trace, Operation.call(_nonzero, mask))) is None:
        return None
    return [trace.term(trace.emit("select", found, 0, dim)) for dim in range(mask.example.dim())]


def _places(trace: Trace, operation: Operation) -> Operation | None:
    tensor = operation.args[0]
    is_where = operation.name == "where"
    if operation.args[1:] or (is_where and operation.kwargs) or not tensor.example.dim():
        return None
    if (found := _decided(trace, Operation.call(_nonzero, tensor))) is None:
        return None
    own = trace.term(trace.emit("clone", found))  # the caller may write to it
    return Operation.call("unbind" if is_where or operation.kwargs.get("as_tuple") else "t", own)


def _lookup(trace: Trace, operation: Operation) -> Operation | None:
    tensor, index, *stored = operation.args
    parts = list(index) if isinstance(index, tuple) else [index]
    if not any(map(_is_mask, parts)) or not _masks_fit(operation):
        return None
    if stored and not _needs_positions(trace, parts, stored[0]):
        return None
    replaced = []
    for part in parts:
        if (positions := _positions(trace, part) if _is_mask(part) else [part]) is None:
            return None
        replaced += positions
    return Operation.call(operation.target, tensor, tuple(replaced), *stored)


def _needs_positions(trace: Trace, index: list[Any], stored: Any) -> bool:
    """A store through a mask is no break, but a backend cannot give its rows a gradient."""
    if surroundings.is_inside_arm(trace) or not (terms.is_tensor(stored) and stored.example.dim()):
        return False
    if stored.example.requires_grad and torch.is_grad_enabled():
        trace.loses_frame = True
        return True
    lookups = (Operation.call(_nonzero, mask) for mask in filter(_is_mask, index))
    return all(eligibility.is_known(trace, functools.partial(_step, one)) for one in lookups)


def _is_mask(part: Any) -> bool:
    return terms.is_tensor(part) and part.example.dtype == torch.bool and part.example.dim() > 0


def _masks_fit(lookup: Operation) -> bool:
    """Positions would not show that a mask has the wrong shape."""
    for call in (lookup.replay().calls or [])[-1:]:
        sizes = list(call.arguments["self"].shape) if "indices" in call.arguments else []
        for index in call.arguments.get("indices", ()):
            is_mask = index is not None and index.dtype == torch.bool
            own, sizes = sizes[: (width := index.dim() if is_mask else 1)], sizes[width:]
            if is_mask and list(index.shape) != own:
                return False
        return "indices" in call.arguments
    return False


def _masked_select(trace: Trace, operation: Operation) -> Operation | None:
    tensor, mask = operation.args[0], operation.argument(1, "mask")
    if not _is_mask(mask):
        return None
    if tensor.example.shape != mask.example.shape:
        pair = trace.items(trace.emit(torch.broadcast_tensors, tensor, mask))
        tensor, mask = map(trace.term, pair)
    positions = _positions(trace, mask)
    return Operation.call(operator.getitem, tensor, tuple(positions)) if positions else None


def _bounded(function: Callable[..., Any], counts: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """For a result that grows with `counts`. The original may not get this far with huge ones."""
    if counts.numel() and counts.max() > slicing.MOST_ELEMENTS:
        raise OverflowError
    return function(counts, *args, **kwargs)


def _repeated(trace: Trace, operation: Operation) -> Operation | None:
    tensor, repeats = operation.args[0], operation.argument(1, "repeats")
    if operation.kwargs.get("output_size") is not None:
        return None
    if repeats is None:
        return _whole(trace, operation)
    if not terms.is_tensor(repeats) or repeats.example.dim() > 1 or not tensor.example.dim():
        return None
    if (dim := operation.argument(2, "dim")) is None:
        tensor, dim = trace.term(trace.emit("flatten", tensor)), 0
    if not -tensor.example.dim() <= dim < tensor.example.dim():
        return None
    if repeats.example.numel() == 1:
        length = (
            trace.emit("size", tensor, dim) if _is_dynamic(tensor) else tensor.example.size(dim)
        )
        repeats = trace.term(trace.emit("expand", repeats, length))
    if len(repeats.example) != tensor.example.shape[dim]:
        return None
    rows = _decided(trace, Operation.call(_bounded, torch.repeat_interleave, repeats))
    return rows and Operation.call("index_select", tensor, dim, trace.term(rows))


def _is_dynamic(tensor: Term) -> bool:
    return not all(type(size) is int for size in tensor.example.shape)


def _split(trace: Trace, operation: Operation) -> Operation | None:
    edges = operation.argument(1, "tensor_indices_or_sections")
    if not (terms.is_tensor(edges) and edges.example.is_cpu and edges.example.dtype == torch.int64):
        return None
    if (listed := _decided(trace, Operation.call("tolist", edges))) is None:
        return None
    dim = operation.argument(2, "dim", 0)
    return Operation.call("tensor_split", operation.args[0], trace.term(listed), dim)


def _whole(trace: Trace, operation: Operation) -> Operation | None:
    """For an operator without a gradient, which the prologue runs itself."""
    if any(nodes.needs_gradient(term.node) for term in operation.terms):
        return None
    if "unique" not in operation.name:
        is_method = isinstance(operation.target, str)
        function = getattr(torch, operation.target) if is_method else operation.target
        operation = Operation(_bounded, (function, *operation.args), operation.kwargs)
    if (found := _decided(trace, operation)) is None:
        return None
    if values.is_tensor(found):
        return Operation.call("clone", trace.term(found))
    copies = tuple(trace.term(trace.emit("clone", item)) for item in trace.items(found))
    return Operation.call(operator.getitem, copies, slice(None))


_REWRITES: dict[str, Callable[[Trace, Operation], Operation | None]] = {
    **dict.fromkeys(("argwhere", "nonzero", "where"), _places),
    **dict.fromkeys(("bincount", "unique", "unique_consecutive"), _whole),
    **dict.fromkeys(("getitem", "setitem"), _lookup),
    "masked_select": _masked_select,
    "repeat_interleave": _repeated,
    "tensor_split": _split,
}
