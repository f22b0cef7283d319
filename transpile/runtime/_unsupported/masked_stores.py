"""`h[mask] = vector`, where the vector needs a gradient, as a `torch.where`.

AOTAutograd fails on the store, whose backward takes as many rows as the mask has chosen.
"""

from __future__ import annotations

import functools
import operator

import torch

from transpile.runtime._private import hooks, nodes, surroundings, terms
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._stand_ins import carried_by
from transpile.runtime._unsupported import substitution


def begin(trace: Trace) -> None:
    if not surroundings.is_exporting(trace):
        hooks.rewrite_operations(trace, _rewrite, in_subgraphs=True)


def _rewrite(trace: Trace, store: Operation) -> Operation:
    if store.name != "setitem" or not torch.is_grad_enabled() or len(store.terms) != 3:
        return store
    if not all(map(_is_plain, store.terms)) or (first := _first_dim(store)) is None:
        return store
    tensor, mask, value = (term.example for term in store.terms)
    after = tensor.dim() - first - mask.dim()
    is_alike = (value.dtype, value.device) == (tensor.dtype, tensor.device)
    if not (value.requires_grad and value.dim() and is_alike and after >= 0):
        return store
    if not all(map(nodes.is_same_size, mask.shape, tensor.shape[first:])):
        return store
    # It must be the same for each chosen row, and broadcast to one.
    row = [*tensor.shape[:first], 1, *tensor.shape[tensor.dim() - after :]]
    sizes = zip(reversed(value.shape), reversed(row), strict=False)
    if value.dim() > len(row) or not all(
        nodes.is_same_size(own, 1) or nodes.is_same_size(own, wanted) for own, wanted in sizes
    ):
        return store
    if nodes.storage(tensor) in nodes.storages_in([value, mask]):
        return store
    return substitution.attempt(trace, functools.partial(_selected, store, after)) or store


def _is_plain(term: Term) -> bool:
    return terms.is_tensor(term) and not carried_by(term) and nodes.is_plain_example(term.example)


def _first_dim(store: Operation) -> int | None:
    """Where the mask begins, if the rest of the index takes everything."""
    (tensor, mask, _), index = store.terms, store.args[1]
    parts = index if isinstance(index, tuple) else (index,)
    kinds = "".join(
        "m" if terms.is_term(part) else "." if part is ... else ":" if part == slice(None) else "?"
        for part in parts
    )
    if "?" in kinds or kinds.count("m") != 1 or kinds.count(".") > 1:
        return None
    spare = tensor.example.dim() - kinds.count(":") - mask.example.dim()
    if mask.example.dtype != torch.bool or not mask.example.dim() or spare < 0:
        return None
    return kinds.replace(".", ":" * spare).index("m")


def _selected(store: Operation, after: int, site: Trace) -> Operation:
    site.loses_frame = True
    tensor, mask, value = store.terms
    if mask.example.device != tensor.example.device:
        mask = site.term(site.emit("to", mask, tensor.example.device))
    if value.example.dim() > after:
        spread = ..., *[None] * (mask.example.dim() - 1), *[slice(None)] * after
        value = site.emit(operator.getitem, value, spread)
    chosen = site.emit(operator.getitem, mask, (..., *[None] * after))
    merged = site.emit(torch.where, chosen, value, tensor)
    return Operation.call(operator.setitem, tensor, ..., site.term(merged))
