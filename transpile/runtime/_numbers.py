"""Makes traced numbers, and converts them as Python does."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false

from transpile.runtime._private import nodes, terms
from transpile.runtime._private.terms import Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import DTYPES, Number, Sites, carried_by

WIDEST = 63
COUNT_BITS = 48
"""Enough for any count of elements, and for a Python int that changes from call to call."""
SURELY_FITS = 2.0**62
MOST_EXACT_BITS = 104
"""Up to here, an estimate is close enough to tell how often the carrier has wrapped."""


def read(trace: Trace, tensor: Term, sites: Sites) -> Number:
    """`tensor.item()`."""
    example = tensor.example
    if example.is_complex() or example.dtype == torch.uint64 or example.layout != torch.strided:
        raise Refusal(f"a number of dtype {example.dtype} cannot be traced")
    if example.device.type not in ("cpu", "cuda"):
        raise Refusal(f"{example.device.type} may have no float64")
    kind = float if example.is_floating_point() else bool if example.dtype == torch.bool else int
    # A copy, which later writes to the tensor do not reach.
    carrier = tensor.detach().reshape(()).to(DTYPES[kind], copy=True)
    return Number(carrier, sites, _bits_of(tensor) if kind is int else 1)


def _bits_of(tensor: Term) -> int:
    name, sources = nodes.name_of(tensor.node), tensor.node.all_input_nodes
    sums_mask = name == "sum" and nodes.example(sources[0]).dtype == torch.bool
    if (sums_mask or name in {"argmax", "argmin", "count_nonzero"}) and not nodes.version(
        tensor.example
    ):
        return COUNT_BITS
    return min(torch.iinfo(tensor.example.dtype).bits, WIDEST)


def is_number(value: Any) -> bool:
    """Whether an operand is a Python number: a constant, a changing one, or a traced one."""
    real = value.example if terms.is_term(value) else value
    return type(real) in DTYPES or isinstance(real, torch.SymInt | torch.SymFloat | torch.SymBool)


def of(value: Any, like: Term) -> Number:
    """An operand as a traced number, on the device of `like`."""
    device, graph = like.example.device, like.node.graph
    if isinstance(number := carried_by(value), Number):
        return on_device(number, device)
    if not is_number(value) or (terms.is_term(value) and free_unbacked_symbols(value.example)):
        raise Refusal("a traced number meets a value that is no plain number")
    if terms.is_term(value) and isinstance(value.example, torch.SymBool):
        value = bool(value.example)
    if not terms.is_term(value):
        bits = 1 if type(value) is float else int(value).bit_length()
        if bits > WIDEST:
            raise Refusal("an integer needs more than 64 bits")
        full = terms.make(graph, torch.full, (), value, dtype=DTYPES[type(value)], device=device)
        return Number(full, bits=bits)
    kind = int if isinstance(value.example, torch.SymInt) else float
    limit = 2**COUNT_BITS
    if kind is int and not guard_or_false((value.example < limit) & (value.example > -limit)):
        raise Refusal("an integer is too large to trace")
    one = terms.make(graph, torch.ones, (), dtype=DTYPES[kind], device=device)
    return Number(one * value, bits=COUNT_BITS)


def on_device(number: Number, device: torch.device) -> Number:
    if number.carrier.example.device == device:
        return number
    estimate = None if number.estimate is None else number.estimate.to(device)
    return replace(number, carrier=number.carrier.to(device), estimate=estimate)


def as_float(number: Number) -> Term:
    if number.kind is float:
        return number.carrier
    exact = number.carrier.to(torch.float64)
    return exact if number.estimate is None else torch.where(fits(number), exact, number.estimate)


def fits(number: Number) -> Term:
    """For an int with an estimate: whether its carrier holds its value."""
    assert number.estimate is not None
    return (number.estimate - number.carrier.to(torch.float64)).abs() < SURELY_FITS


def unwrapped(carrier: int, estimate: float) -> int:
    """The value of an int with an estimate, and at most `MOST_EXACT_BITS`."""
    return carrier + round((estimate - carrier) / 2**64) * 2**64


def truth(number: Number) -> Term:
    return number.carrier if number.kind is bool else as_float(number) != 0


def select(condition: Term, first: Number, second: Number) -> Number:
    """`first if condition else second`."""
    return replace(_select(condition, first, second), tensor_dtype=tensor_dtype_of(first, second))


def tensor_dtype_of(*numbers: Number) -> torch.dtype | None:
    dtypes = {number.tensor_dtype for number in numbers} - {None}
    if len(dtypes) > 1:
        raise Refusal("numbers meet that are tensors of different dtypes on some calls")
    return next(iter(dtypes), None)


def _select(condition: Term, first: Number, second: Number) -> Number:
    kinds, sites = {first.kind, second.kind}, first.sites | second.sites
    if kinds == {int, float}:
        chosen = torch.where(condition, as_float(first), as_float(second))
        if max(first.bits, second.bits) > 53:
            raise Refusal("a number is a float on some calls, and a large int on others")
        return Number(chosen, sites, may_be_int=True)
    if len(kinds) > 1:
        raise Refusal("a number is a bool on some calls only")
    estimate = None
    if first.estimate is not None or second.estimate is not None:
        estimate = torch.where(condition, as_float(first), as_float(second))
    chosen = torch.where(condition, first.carrier, second.carrier)
    may_be_int = first.may_be_int or second.may_be_int
    return Number(chosen, sites, max(first.bits, second.bits), estimate, may_be_int)
