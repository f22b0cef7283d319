"""Python's own arithmetic on traced numbers: in double precision, and with its exceptions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from transpile.runtime._devices import no_float64
from transpile.runtime._devices.gpu_floats import mark
from transpile.runtime._effects import eager_fallback, runtime_checks
from transpile.runtime._graph import traced_numbers
from transpile.runtime._graph.traced_numbers import MOST_EXACT_BITS, WIDEST, as_float
from transpile.runtime._operators.mutations import AUGMENTED
from transpile.runtime._private import surroundings
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import DTYPES, Number, carried_by, sites_of
from transpile.runtime._symbolic import float_ops, sign_analysis

_COMPARISONS = {"eq", "ge", "gt", "le", "lt", "ne"}
_SAME_FOR_TENSORS = {"add", "mul", "neg", "sub", *_COMPARISONS}
_ROUNDINGS = {"ceil": "ceil", "floor": "floor", "int": "trunc", "round": "round", "trunc": "trunc"}
_TESTS = {"isfinite", "isinf", "isnan"}
_NEVER_FAIL = {"asinh", "atan", "atan2", "copysign", "erf", "erfc", "tanh"}
_MAY_FAIL = {
    *("acos", "acosh", "asin", "atanh", "cos", "cosh", "exp", "expm1", "fmod", "hypot", "lgamma"),
    *("log", "log10", "log1p", "log2", "sin", "sinh", "sqrt", "tan"),
}
_FLOAT_BITS = 1024
_FLOAT_DIGITS = 53


def compute(trace: Trace, operation: Operation) -> Number:
    """`operation`, all of whose operands are numbers and one at least is traced."""
    traced = filter(None, map(carried_by, operation.terms))
    like = traced_numbers.leading(number.carrier for number in traced)
    operands = [traced_numbers.of(value, like) for value in operation.args]
    if operation.kwargs:
        raise Refusal(f"`{operation.name}` of a traced number has keyword arguments")
    name, tensor_dtype = plain_name(operation), traced_numbers.tensor_dtype_of(*operands)
    is_by_constant = name == "truediv" and type(operation.args[1]) in (int, float)
    is_same = (name in _SAME_FOR_TENSORS or is_by_constant) and operation.target not in AUGMENTED
    if tensor_dtype and not is_same:
        raise Refusal(f"a value that is a tensor on some calls only goes into `{operation.name}`")
    if tensor_dtype and name in _COMPARISONS:  # a tensor rounds the other side to its own dtype
        if tensor_dtype != torch.float64 and not all(map(_is_float32, operation.args)):
            raise Refusal("a value that is a tensor on some calls only is compared")
        tensor_dtype = torch.bool
    result = _Arithmetic(trace, operation).apply(*operands)
    return replace(result, sites=sites_of(operation), tensor_dtype=tensor_dtype)


def _is_float32(value: Any) -> bool:
    if number := carried_by(value):
        return number.tensor_dtype is not None
    return type(value) in (int, float) and no_float64.holds(value)


def plain_name(operation: Operation) -> str:
    """`add` for `iadd` and `__add__`, and `sqrt` for Dynamo's `_sym_sqrt`."""
    plain = replace(operation, target=AUGMENTED.get(operation.target, operation.target))
    return plain.name.strip("_").removeprefix("sym_")


class _Arithmetic:
    def __init__(self, trace: Trace, operation: Operation) -> None:
        self._trace, self._name, self._given = trace, plain_name(operation), operation.args
        self._is_math = getattr(operation.target, "__module__", None) == "math"

    def apply(self, a: Number, *others: Number) -> Number:
        result = (
            self._binary(a, *others) if len(others) == 1 else None if others else self._unary(a)
        )
        if result is None:
            raise Refusal(f"a number that was read from a tensor goes into `{self._name}`")
        return result

    def _unary(self, a: Number) -> Number | None:
        name = self._name
        if name in {"bool", "truth", "not"}:
            return Number(~traced_numbers.truth(a) if name == "not" else traced_numbers.truth(a))
        if a.is_narrow and name in {"abs", "neg", "pos"}:  # these commute with rounding
            return replace(a, carrier=getattr(operator, name)(a.carrier))
        if a.is_narrow and name in {"float", *_TESTS}:
            carrier = traced_numbers.exact_carrier(a)
            return Number(carrier if name == "float" else getattr(torch, name)(carrier))
        if name in {"float", "fabs"}:
            return Number(as_float(a).abs() if name == "fabs" else as_float(a))
        if name in _TESTS:
            return Number(getattr(torch, name)(as_float(a)))
        if name in _ROUNDINGS:
            return self._rounded(a) if a.kind is float else _as_int(a)
        if name in {"abs", "neg", "pos"}:
            a = a if a.kind is float else _as_int(a)
            if a.kind is float or a.bits < WIDEST or name == "pos":
                carrier = getattr(operator, name)(a.carrier)
                return replace(a, carrier=mark(carrier) if a.kind is float else carrier)
            value = as_float(a)  # the smallest int64 has no opposite
            carrier = -a.carrier if name == "neg" else torch.where(value < 0, -a.carrier, a.carrier)
            estimate = getattr(operator, name)(value)
            return Number(carrier, bits=max(a.bits, WIDEST + 1), estimate=estimate)
        return self._math(a)

    def _rounded(self, a: Number) -> Number:
        value = as_float(a)
        is_bad = ~torch.isfinite(value)
        self._check(is_bad, int, a)
        return _whole(getattr(torch, _ROUNDINGS[self._name])(torch.where(is_bad, 0.0, value)))

    def _math(self, *operands: Number) -> Number | None:
        if self._name not in _NEVER_FAIL | _MAY_FAIL or (self._name == "log" and operands[1:]):
            return None
        result = mark(getattr(torch, self._name)(*map(as_float, operands)))
        if self._name in _MAY_FAIL:
            self._check(_has_failed(result, *operands), getattr(math, self._name), *operands)
        return Number(result)

    def _binary(self, a: Number, b: Number) -> Number | None:
        name, is_float = self._name, float in (a.kind, b.kind)
        if name in _COMPARISONS:
            return Number(self._compare(getattr(operator, name), a, b))
        if name in {"max", "min"}:  # the first, unless the second beats it: NaN never does
            beats = self._compare(operator.gt if name == "max" else operator.lt, b, a)
            return traced_numbers.select(beats, b, a)
        if name in {"and", "or", "xor"} and a.kind is b.kind is bool:
            return Number(getattr(operator, f"__{name}__")(a.carrier, b.carrier))
        if name in {"add", "sub", "mul"}:
            bits = a.bits + b.bits if name == "mul" else max(a.bits, b.bits) + 1
            return self._exact(getattr(operator, name), a, b, bits)
        if name == "pow":
            return self._power(a, b)
        if name == "truediv" or (name in {"floordiv", "mod"} and is_float):
            self._check_divisor(a, b)
            quotient = float_ops.DIVISIONS[name](as_float(a), as_float(b))
            return Number(quotient, may_be_int=name != "truediv" and _may_be_ints(a, b))
        if name in {"floordiv", "mod"}:
            return self._integer_division(a, b)
        return self._math(a, b)

    def _exact(self, function: Callable[..., Any], a: Number, b: Number, bits: int) -> Number:
        if float in (a.kind, b.kind):
            result = mark(function(as_float(a), as_float(b)))
            if function is not operator.mul and self._has_constant_zero():
                result = float_ops.signed_sum(result, as_float(a), as_float(b), function)
            return Number(result, may_be_int=_may_be_ints(a, b))
        if is_sum := function in (operator.add, operator.sub):
            self._check_cancellation(a, b)
        estimate = mark(function(as_float(a), as_float(b))) if bits > WIDEST else None
        is_nudge = is_sum and min(a.bits, b.bits) <= WIDEST
        if estimate is not None and bits > _FLOAT_BITS and not is_nudge:
            leave_to_python(self._trace, ~torch.isfinite(estimate), _too_large)
        carrier = function(_as_int(a).carrier, _as_int(b).carrier)
        return Number(carrier, bits=bits, estimate=estimate)

    def _compare(self, function: Callable[..., Term], a: Number, b: Number) -> Term:
        """Python compares exactly, also where an int has more digits than a float."""
        if float not in (a.kind, b.kind):
            if a.estimate is None and b.estimate is None:
                return function(_as_int(a).carrier, _as_int(b).carrier)
            self._check_cancellation(a, b)
            return function(_difference(a, b), 0)
        if a.is_narrow or b.is_narrow:
            return self._compare_narrow(function, a, b)
        result = function(as_float(a), as_float(b))
        is_small = any(type(x) is float and abs(x) < 2**_FLOAT_DIGITS for x in self._given)
        if is_small or max(a.bits, b.bits) <= _FLOAT_DIGITS:
            return result
        gap = _difference(*(_whole(n.carrier) if n.kind is float else n for n in (a, b)))
        return torch.where(as_float(a) == as_float(b), function(gap, 0), result)

    def _compare_narrow(self, function: Callable[..., Term], a: Number, b: Number) -> Term:
        first, second = self._given[::-1] if self._name in {"max", "min"} else self._given
        if type(second) in (int, float):
            return no_float64.compare(function, traced_numbers.as_float32(a), second)
        if type(first) in (int, float):
            return no_float64.compare(
                lambda x, y: function(y, x), traced_numbers.as_float32(b), first
            )
        return function(traced_numbers.as_float32(a), traced_numbers.as_float32(b))

    def _check_cancellation(self, a: Number, b: Number) -> None:
        """Two huge ints may differ by less than the error of an estimate. `int(x)` has none."""
        if min(a.bits, b.bits) > MOST_EXACT_BITS and not a.bits == b.bits == _FLOAT_BITS:
            smaller = torch.minimum(as_float(a).abs(), as_float(b).abs())
            leave_to_python(self._trace, smaller >= 2.0**MOST_EXACT_BITS, _too_large)

    def _has_constant_zero(self) -> bool:
        return any(type(value) in DTYPES and not value for value in self._given)

    def _power(self, a: Number, b: Number) -> Number:
        exponent = self._given[1]
        if float not in (a.kind, b.kind) and not self._is_math:
            if type(exponent) is not int:
                raise Refusal("an int to a traced power is a float on some calls")
            if exponent >= 0:
                return self._exact(operator.pow, a, b, a.bits * exponent)
        result = mark(torch.pow(as_float(a), as_float(b)))
        is_whole = b.kind is not float or (type(exponent) is float and exponent.is_integer())
        if self._is_math or is_whole or sign_analysis.is_never_negative(a.carrier.node):
            self._check(
                _has_failed(result, a, b), math.pow if self._is_math else operator.pow, a, b
            )
        else:
            leave_to_python(self._trace, _has_failed(result, a, b), _real_power, a, b)
        if type(exponent) in (int, float) and exponent % 2 == 0:
            result = result.abs()  # shows that a root of it is real
        return Number(result, may_be_int=_may_be_ints(a, b) and float in (a.kind, b.kind))

    def _integer_division(self, a: Number, b: Number) -> Number:
        if max(a.bits, b.bits) > WIDEST + 1:
            raise Refusal("an integer that is divided may need more than 64 bits")
        self._check_divisor(a, b)
        dividend, divisor = (as_int64(self._trace, number) for number in (a, b))
        # The smallest int64 over -1 overflows, and that stops the process on some machines.
        is_unit = (divisor == 0) | (divisor == -1)
        safe = torch.where(is_unit, 1, divisor)
        if self._name == "mod":
            return Number(dividend % safe, bits=min(b.bits, WIDEST))
        if a.bits >= WIDEST and not sign_analysis.is_never_negative(b.carrier.node):
            is_lowest = dividend == -(2**WIDEST)
            leave_to_python(self._trace, (divisor == -1) & is_lowest, _too_large)
            # For a negative divisor, Triton's `//` negates the dividend, and this one wraps.
            step = (is_lowest & (safe < 0)).to(torch.int64)
            quotient = (dividend - step * safe) // safe + step
        else:
            quotient = dividend // safe
        return Number(torch.where(is_unit, -dividend, quotient), bits=min(a.bits, WIDEST))

    def _check_divisor(self, a: Number, b: Number) -> None:
        if type(self._given[1]) not in (int, float) or not self._given[1]:
            self._check(~traced_numbers.truth(b), getattr(operator, self._name), a, b)

    def _check(self, failed: Term, function: Callable[..., Any], *operands: Number) -> None:
        runtime_checks.run_if(
            self._trace, failed, function, [operand.carrier for operand in operands]
        )


def as_int64(trace: Trace, number: Number) -> Term:
    if number.estimate is not None:
        leave_to_python(trace, ~traced_numbers.fits(number), _too_large)
    return _as_int(number).carrier


def _has_failed(result: Term, *operands: Number) -> Term:
    """Python has no float to give where C makes NaN of a number, or infinity of a finite one."""
    failed = ~torch.isfinite(result)
    for value in map(as_float, operands):
        failed = failed & torch.where(result.isnan(), ~value.isnan(), torch.isfinite(value))
    return failed


def leave_to_python(
    trace: Trace, failed: Term, error: Callable[..., None], *operands: Number
) -> None:
    """For a result that no tensor holds. An exported program has no Python, and fails instead."""
    if surroundings.is_exporting(trace):
        runtime_checks.run_if(trace, failed, error, [operand.carrier for operand in operands])
    else:
        eager_fallback.run_eagerly_if(trace, failed)


def _too_large() -> None:
    raise OverflowError("int too big to convert")


def _real_power(base: float, exponent: float) -> None:
    if isinstance(base**exponent, complex):
        raise ValueError(f"{base} ** {exponent} is complex, which a compiled graph cannot hold")


def _as_int(number: Number) -> Number:
    return Number(number.carrier.to(torch.int64)) if number.kind is bool else number


def _may_be_ints(*operands: Number) -> bool:
    return all(operand.kind is not float or operand.may_be_int for operand in operands)


def _difference(a: Number, b: Number) -> Term:
    wrapped = _as_int(a).carrier - _as_int(b).carrier
    return as_float(Number(wrapped, estimate=as_float(a) - as_float(b)))


def _whole(value: Term) -> Number:
    """A float without a fraction as an int, whose carrier wraps as that of any other does."""
    low = torch.fmod(torch.where(torch.isfinite(value), value, 0.0), 2.0**64)
    low = torch.where(low >= 2.0**WIDEST, low - 2.0**64, low)
    low = torch.where(low < -(2.0**WIDEST), low + 2.0**64, low)
    return Number(low.to(torch.int64), bits=_FLOAT_BITS, estimate=value)
