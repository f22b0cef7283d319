"""Type promotion for a traced number as the operand of a tensor operation.

A Python number promotes less than a tensor does. So the operation is first tried with a number, and
the carrier is then given the dtype that torch would have converted the number to.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from transpile.runtime._devices import half_precision, no_float64
from transpile.runtime._effects import runtime_checks
from transpile.runtime._graph import traced_numbers
from transpile.runtime._operators.mutations import AUGMENTED
from transpile.runtime._private import nodes, terms
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Number, carried_by, example_of
from transpile.runtime._symbolic import arithmetic, indexing

_ARITHMETIC = {
    *("add", "and", "div", "divide", "floor_divide", "floordiv", "fma", "fmod", "lerp", "mod"),
    *("mul", "multiply", "or", "pow", "remainder", "sub", "subtract", "true_divide", "truediv"),
}
_ROUNDED_ON_CPU = {"add", "fmod", "mod", "remainder", "sub", "subtract"}
_COMPARISONS = {"eq", "ge", "greater", "gt", "le", "less", "lt", "ne", "not_equal"}
_BOUNDS = {"clamp", "clamp_max", "clamp_min", "clip"}
TAKE_NUMBERS_AS_TENSORS = _ARITHMETIC | _BOUNDS | _COMPARISONS | {"abs", "neg", "pos"}
"""With a tensor that holds the number in its place, these give the same values."""
_FILLS = {"fill", "index_fill", "masked_fill", "setitem", "where"}
_CONVERSIONS = {"as_tensor", "new_tensor", "scalar_tensor", "tensor"}
_FILL_VALUE_AT = {"full": 1, "full_like": 1, "new_full": 2}


def rewrite(trace: Trace, operation: Operation) -> Operation:
    name = arithmetic.plain_name(operation)
    operation = indexing.with_numbers(trace, operation)
    if not any(map(_is_traced, operation.terms)):
        return operation
    replay = operation.replay(example_of)
    expected = operation.args[0].example if name == "setitem" else replay.result
    if replay.calls is None or not torch.is_tensor(expected):
        raise _refusal(operation)
    if any(carried_by(term).tensor_dtype for term in operation.terms if _is_traced(term)):
        _check_with_tensors(operation, expected, name)
    operands = _Operands(trace, operation, expected)
    if name in _ARITHMETIC or name in {"addcdiv", "addcmul"}:
        return operands.arithmetic(name)
    if name in _COMPARISONS:
        return operands.cast(operation, torch.result_type(*operation.with_terms(example_of).args))
    if name in _BOUNDS:
        return operands.bounds()
    if name in _FILLS:
        return operands.cast(operation, expected.dtype, is_checked=True)
    if name in _CONVERSIONS:
        return operands.converted(operation.args[name == "new_tensor"])
    if name in _FILL_VALUE_AT:
        return operands.filled(operation.argument(_FILL_VALUE_AT[name], "fill_value"))
    if name == "gumbel_softmax" and expected.dim():  # It only divides by its temperature.
        return operands.cast(operation, torch.promote_types(expected.dtype, torch.float32))
    if name == "pad":
        return operands.padded()
    if name == "nan_to_num":
        return operands.without_nan()
    raise _refusal(operation)


def _check_with_tensors(operation: Operation, expected: torch.Tensor, name: str) -> None:
    """A value that is a tensor on some calls only must give the same dtype either way."""

    def as_tensor(term: Term) -> Any:
        dtype = getattr(carried_by(term), "tensor_dtype", None)
        with nodes.faking():
            return expected.new_ones((), dtype=dtype) if dtype else example_of(term)

    result = operation.replay(as_tensor).result
    is_written = _is_traced(operation.args[0]) and operation.name != name
    is_keyword = any(_is_traced(operation.kwargs.get(key)) for key in ("alpha", "value"))
    is_allowed = name in _ARITHMETIC | _BOUNDS and not (is_written or is_keyword)
    if not is_allowed or getattr(result, "dtype", None) != expected.dtype:
        raise Refusal(f"a value that is a tensor on some calls only goes into `{operation.name}`")


def _refusal(operation: Operation) -> Refusal:
    return Refusal(f"a number that was read from a tensor goes into `{operation.name}`")


def _is_traced(value: object) -> bool:
    return isinstance(carried_by(value), Number)


class _Operands:
    def __init__(self, trace: Trace, operation: Operation, expected: torch.Tensor) -> None:
        self._trace, self._operation, self._expected = trace, operation, expected
        tensors = [term.example for term in operation.terms if terms.is_tensor(term)]
        traced = filter(None, map(carried_by, operation.terms))
        if any(number.may_be_int for number in traced) and not (
            tensors and all(t.is_floating_point() for t in tensors if t.dtype != torch.bool)
        ):
            raise Refusal("a number is an int on some calls only, and that would change a dtype")

    def _tensor(self, value: Any, dtype: torch.dtype, is_checked: bool = False) -> Term:
        """`is_checked` is for operations that raise if the number does not fit the dtype."""
        like = next(filter(None, map(carried_by, self._operation.terms))).carrier
        number = carried_by(value) if _is_traced(value) else traced_numbers.of(value, like)
        is_float = dtype.is_floating_point or dtype.is_complex
        if number.kind is not float:
            carrier = arithmetic.as_int64(self._trace, number)
        elif is_float and dtype.to_real().itemsize <= 4:  # torch converts by way of float32
            carrier = number.carrier
        else:
            carrier = traced_numbers.exact_carrier(number)
        if is_checked and _is_traced(value) and dtype != torch.bool:
            limits = torch.finfo(dtype) if is_float else torch.iinfo(dtype)
            is_safe = limits.bits >= 32 if is_float else number.kind is not float
            if not is_safe or (not is_float and number.bits >= limits.bits):
                fits = (carrier >= limits.min) & (carrier <= limits.max)
                fill = functools.partial(_fill, dtype)
                runtime_checks.run_if(self._trace, ~fits, fill, [carrier], label=str(dtype))
        device = self._expected.device
        if carrier.example.device == device:
            return carrier.to(dtype)
        is_wide_there = no_float64.has_float64(device)
        return carrier.to(device).to(dtype) if is_wide_there else carrier.to(dtype).to(device)

    def cast(self, operation: Operation, dtype: torch.dtype, is_checked: bool = False) -> Operation:
        return operation.with_terms(
            lambda term: self._tensor(term, dtype, is_checked) if _is_traced(term) else term
        )

    def arithmetic(self, name: str) -> Operation:
        dtype, operation = self._expected.dtype, self._operation
        if name == "pow" and not dtype.is_floating_point:
            raise Refusal("an integer tensor is raised to a traced power")
        # Most half-precision kernels keep a number in float32.
        is_rounded = name in _ROUNDED_ON_CPU and self._expected.is_cpu and not operation.kwargs
        is_half = dtype.is_floating_point and dtype.itemsize < 4
        wide = torch.float32 if is_half and not is_rounded else dtype
        is_number_first = _is_traced(operation.args[0])
        target = operation.target
        if is_number_first:
            target = AUGMENTED.get(target, target)  # `+=` makes a new number
        if name == "pow" and dtype == torch.float16 and not is_number_first:
            self._check_exponent(operation.argument(1, "exponent"))
        operation = self.cast(operation, wide)
        args, kwargs = list(operation.args), dict(operation.kwargs)
        if is_number_first and terms.is_tensor(args[1]):
            args[1] = args[1].to(wide)
        for keyword in ("alpha", "value"):
            if _is_traced(self._operation.kwargs.get(keyword)):
                factor = args[1].to(wide) if terms.is_tensor(args[1]) else args[1]
                args[1] = factor * kwargs.pop(keyword)
        operation = Operation(target, tuple(args), kwargs)
        result = operation.replay().result
        if result is None:
            raise _refusal(operation)
        is_narrow = any(half_precision.is_narrow(term.example) for term in operation.terms)
        if is_narrow and wide != dtype and "out" not in kwargs:
            operation = half_precision.in_float32(operation)
        return operation if result.dtype == dtype else Operation.call("to", operation.add(), dtype)

    def _check_exponent(self, exponent: Term) -> None:
        """torch's kernel raises for one that float16 cannot hold."""
        number = carried_by(exponent)
        size = (number.carrier if number.is_narrow else traced_numbers.as_float(number)).abs()
        is_too_large = (size > torch.finfo(torch.float16).max) & size.isfinite()
        arithmetic.leave_to_python(self._trace, is_too_large, _raise_half_to, number)

    def bounds(self) -> Operation:
        """Both bounds must be numbers, or both tensors."""

        def as_tensor(bound: Any) -> Any:
            is_number = traced_numbers.is_number(bound)
            return self._tensor(bound, self._expected.dtype) if is_number else bound

        tensor, *bounds = self._operation.args
        named = {name: as_tensor(bound) for name, bound in self._operation.kwargs.items()}
        return Operation(self._operation.target, (tensor, *map(as_tensor, bounds)), named)

    def converted(self, data: Any) -> Operation:
        if self._operation.kwargs.get("requires_grad"):
            raise _refusal(self._operation)

        def build(item: Any) -> Term:
            if isinstance(item, list | tuple):
                return torch.stack([build(part) for part in item])
            return self._tensor(item, self._expected.dtype)

        return Operation.call("clone", build(data))

    def _with_zeros(self, *traced: Any) -> Operation:
        """The operation with 0 for `traced`, which must be the only traced numbers in it."""
        chosen = [value for value in traced if _is_traced(value)]
        if len(chosen) != sum(map(_is_traced, self._operation.terms)):
            raise _refusal(self._operation)
        return self._operation.with_terms(
            lambda term: carried_by(term).kind(0) if _is_traced(term) else term
        )

    def filled(self, value: Any) -> Operation:
        if self._operation.kwargs.get("requires_grad"):
            raise _refusal(self._operation)
        fill = self._tensor(value, self._expected.dtype, is_checked=True)
        return Operation.call("copy_", self._with_zeros(value).add_to(self._trace.graph), fill)

    def padded(self) -> Operation:
        tensor, value = self._operation.args[0], self._operation.argument(3, "value")
        padded = self._with_zeros(value).add()
        marks = torch.ones_like(tensor, dtype=torch.bool)
        inside = torch.constant_pad_nd(marks, self._operation.argument(1, "pad"))
        fill = self._tensor(value, self._expected.dtype, is_checked=True)
        return Operation.call(torch.where, inside, padded, fill)

    def without_nan(self) -> Operation:
        operation, tensor = self._operation, self._operation.args[0]
        if operation.name.endswith("_"):
            raise _refusal(operation)
        tests = {"nan": torch.isnan, "posinf": torch.isposinf, "neginf": torch.isneginf}
        given = {name: operation.argument(at, name) for at, name in enumerate(tests, start=1)}
        result = self._with_zeros(*given.values()).add()
        for name, value in given.items():
            if _is_traced(value):
                fill = self._tensor(value, self._expected.dtype)
                result = torch.where(tests[name](tensor), fill, result)
        return Operation.call("clone", result)


def _fill(dtype: torch.dtype, number: float) -> None:
    torch.empty(2, dtype=dtype).fill_(number)


def _raise_half_to(exponent: float) -> None:
    torch.ones(2, dtype=torch.float16).pow(exponent)
