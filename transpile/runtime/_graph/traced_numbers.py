"""Traced numbers: Python scalars in 0-d tensors, converted as Python converts them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    guard_or_false,
    statically_known_true,
)

from transpile.runtime._devices import gpu_floats, no_float64, syncs
from transpile.runtime._private import exports, nodes, terms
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
_DEVICES = ("cpu", "cuda", "mps")


def read(trace: Trace, tensor: Term, sites: Sites) -> Number:
    """`tensor.item()`."""
    example = tensor.example
    if not _is_real(example):
        raise Refusal(f"a number of dtype {example.dtype} cannot be traced")
    if example.device.type not in _DEVICES:
        raise Refusal(f"a number on {example.device.type} cannot be traced")
    syncs.note_read(trace, tensor.node)
    return Number(carrier_of(tensor), sites, _bits_of(tensor) if _kind_of(example) is int else 1)


def is_one_number(tensor: torch.Tensor) -> bool:
    return (
        _is_real(tensor)
        and tensor.device.type in _DEVICES
        and statically_known_true(tensor.numel() == 1)
    )


def _is_real(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided
    return is_dense and not (tensor.is_complex() or tensor.dtype == torch.uint64)


def _kind_of(tensor: torch.Tensor) -> type:
    return float if tensor.is_floating_point() else bool if tensor.dtype == torch.bool else int


def carrier_of(tensor: Term) -> Term:
    """A copy, which later writes to the tensor do not reach."""
    dtype = _dtype_of(_kind_of(tensor.example), tensor.example.device)
    return tensor.detach().reshape(()).to(dtype, copy=True)


def _dtype_of(kind: type, device: torch.device) -> torch.dtype:
    return torch.float32 if kind is float and not no_float64.has_float64(device) else DTYPES[kind]


def of_tensor(tensor: Term) -> Number:
    """A 0-d float tensor, for a value that is a Python number on other calls."""
    example = tensor.example
    return Number(tensor.to(_dtype_of(float, example.device)), tensor_dtype=example.dtype)


def _bits_of(tensor: Term) -> int:
    name, sources = nodes.name_of(tensor.node), tensor.node.all_input_nodes
    sums_mask = name == "sum" and nodes.example(sources[0]).dtype == torch.bool
    is_count = sums_mask or name in {"argmax", "argmin", "count_nonzero"}
    if is_count and not nodes.version(tensor.example):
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
    is_unknown = terms.is_term(value) and is_number(value) and free_unbacked_symbols(value.example)
    if is_unknown and torch.compiler.is_exporting():  # which reads every number for itself
        kind = exports.PYTHON_TYPES[type(value.example)]
        dtype = _dtype_of(kind, device)
        carrier = terms.make(graph, torch.scalar_tensor, value, dtype=dtype, device=device)
        return Number(carrier, bits=WIDEST if kind is int else 1)
    if is_unknown or not is_number(value):
        raise Refusal("a traced number is combined with a value that is not a plain number")
    if terms.is_term(value) and isinstance(value.example, torch.SymBool):
        value = bool(value.example)
    if not terms.is_term(value):
        bits = 1 if type(value) is float else int(value).bit_length()
        if bits > WIDEST:
            raise Refusal("an integer needs more than 64 bits")
        dtype = _dtype_of(type(value), device)
        is_rounded = dtype == torch.float32 and not no_float64.holds(value)
        fill = no_float64.rounded(value) if is_rounded else value
        full = terms.make(graph, torch.full, (), fill, dtype=dtype, device=device)
        return Number(full, bits=bits, is_rounded=is_rounded)
    kind = int if isinstance(value.example, torch.SymInt) else float
    limit = 2**COUNT_BITS
    if kind is int and not guard_or_false((value.example < limit) & (value.example > -limit)):
        raise Refusal("an integer is too large to trace")
    dtype = _dtype_of(kind, device)
    carrier = terms.make(graph, torch.ones, (), dtype=dtype, device=device) * value
    if dtype == torch.float64:
        gpu_floats.mark(carrier)
    return Number(carrier, bits=COUNT_BITS, is_rounded=dtype == torch.float32)


def leading(tensors: Iterable[Term]) -> Term:
    """The one on whose device they meet. A copy to the CPU would be a host-device sync."""
    return min(tensors, key=lambda tensor: tensor.example.is_cpu)


def on_device(number: Number, device: torch.device) -> Number:
    if number.carrier.example.device == device:
        return number
    if not no_float64.has_float64(device):
        if number.estimate is not None:
            raise no_float64.refusal(device)
        number = _narrowed(number) if number.kind is float else number
    estimate = None if number.estimate is None else number.estimate.to(device)
    return replace(number, carrier=number.carrier.to(device), estimate=estimate)


def _narrowed(number: Number) -> Number:
    if number.is_narrow:
        return number
    if number.estimate is not None:
        raise no_float64.refusal(number.carrier.example.device)
    is_rounded = number.kind is float or number.bits > no_float64.DIGITS
    return replace(number, carrier=number.carrier.to(torch.float32), is_rounded=is_rounded)


def exact_carrier(number: Number) -> Term:
    if number.is_rounded:
        raise no_float64.refusal(number.carrier.example.device)
    return number.carrier


def as_float32(number: Number) -> Term:
    return exact_carrier(_narrowed(number))


def as_float(number: Number) -> Term:
    """In float64."""
    if number.is_narrow or not no_float64.has_float64(number.carrier.example.device):
        raise no_float64.refusal(number.carrier.example.device)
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
    if number.kind is bool:
        return number.carrier
    return (exact_carrier(number) if number.estimate is None else as_float(number)) != 0


def select(condition: Term, first: Number, second: Number) -> Number:
    """`first if condition else second`."""
    is_mixed = first.kind is not second.kind
    bits, tensor_dtype = max(first.bits, second.bits), tensor_dtype_of(first, second)
    if is_mixed and bool in (first.kind, second.kind):
        raise Refusal("a number is a bool on some calls only")
    if is_mixed and bits > 53:
        raise Refusal("a number is a float on some calls, and a large int on others")
    pair, estimate = (first, second), None
    if first.is_narrow or second.is_narrow:
        pair = _narrowed(first), _narrowed(second)
    elif is_mixed:
        pair = Number(as_float(first)), Number(as_float(second))
    elif first.estimate is not None or second.estimate is not None:
        estimate = torch.where(condition, as_float(first), as_float(second))
    chosen = torch.where(condition, pair[0].carrier, pair[1].carrier)
    sites = first.sites | second.sites
    may_be_int = is_mixed or first.may_be_int or second.may_be_int
    is_rounded = pair[0].is_rounded or pair[1].is_rounded
    return Number(chosen, sites, bits, estimate, may_be_int, tensor_dtype, is_rounded)


def tensor_dtype_of(*numbers: Number) -> torch.dtype | None:
    dtypes = {number.tensor_dtype for number in numbers} - {None}
    if len(dtypes) > 1:
        raise Refusal("two numbers are tensors of different dtypes on some calls")
    return next(iter(dtypes), None)
