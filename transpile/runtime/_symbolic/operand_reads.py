"""Finds the 0-d tensors that an operator takes as Python numbers."""

from __future__ import annotations

import functools
from typing import Any

import torch

from transpile.runtime._private import terms
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._stand_ins import example_of
from transpile.runtime._symbolic import mask_indexing


def first_in(operation: Operation) -> Term | None:
    operands = operation.terms[operation.kind == "call_method" :]
    small = [t for t in operands if terms.is_tensor(t) and t.example.dim() == 0]
    is_index = operation.name in {"getitem", "setitem"}
    if not small or (is_index and mask_indexing.is_masked_index(operation.args[1])):
        return None
    if is_index and any(term.example.dtype is torch.uint8 for term in small):
        return None  # It is read as a mask.
    calls = operation.replay(functools.partial(example_of, number=0)).calls or []
    read = [call.arguments["self"] for call in calls if call.name == "_local_scalar_dense"]
    return next((term for term in small if any(term.example is tensor for tensor in read)), None)


def substituted(operation: Operation, operand: Term, number: Any) -> Operation:
    receiver = operation.args[:1] if operation.kind == "call_method" else ()
    rest = Operation(operation.target, operation.args[len(receiver) :], operation.kwargs)
    rest = rest.with_terms(lambda term: number if term.node is operand.node else term)
    return Operation(operation.target, (*receiver, *rest.args), rest.kwargs)
