"""Runs generated Triton kernels of one element, with the liberties that a GPU's compiler takes.

Each was seen in the PTX that Triton 3.7 makes for an H100: a sum swallows a product as a fused
multiply-add, `-x` is `0 - x`, ints are divided in float32, and `pow` and the like miss by a place.
"""

import operator
import types
from fractions import Fraction
from unittest import mock

import fake_inductor
import numpy as np
from fake_device import simulate


class _Value:
    shape = ()

    def __init__(self, number, factors=None):
        self.number, self.factors, self.dtype = number, factors, type(number)

    def to(self, dtype, bitcast=False):
        if dtype is self.dtype:
            return self
        return _Value(self.number.view(dtype) if bitcast else self.number.astype(dtype))

    def broadcast_to(self, *shape):
        return self

    __getitem__ = broadcast_to

    def __add__(self, other):
        return _sum(self, other, 1)

    def __sub__(self, other):
        return _sum(self, other, -1)

    def __neg__(self):
        return _sum(_Value(self.dtype(0)), self, -1)

    def __mul__(self, other):
        return _Value(self.number * _plain(other), (self.number, _plain(other)))

    def __truediv__(self, other):
        is_int = isinstance(self.number, np.integer)
        return _Value((np.float32(self.number) if is_int else self.number) / _plain(other))

    def __floordiv__(self, other):
        return _Value((self.number - np.fmod(self.number, _plain(other))) // _plain(other))


def _plain(value):
    return getattr(value, "number", value)


def _lifted(function):
    return lambda *operands: _Value(function(*map(_plain, operands)))


for _name in ("and", "eq", "ge", "gt", "invert", "le", "lt", "ne", "or", "xor"):
    setattr(_Value, f"__{_name}__", _lifted(getattr(operator, f"__{_name}__")))
_Value.__mod__ = _lifted(np.fmod)


def _sum(a, b, sign):
    result = a.number + _plain(b) if sign > 0 else a.number - _plain(b)
    if not isinstance(result, np.float64) or not np.isfinite(result):
        return _Value(result)
    first, second = Fraction(float(a.number)), Fraction(float(_plain(b)))
    if a.factors:
        first = operator.mul(*map(Fraction, a.factors))
    elif getattr(b, "factors", None):
        second = operator.mul(*map(Fraction, b.factors))
    return _Value(np.float64(first + sign * second) or result)


def _a_place_short(function):
    def approximate(*operands):
        result = function(*operands)
        return np.nextafter(result, 0) if np.isfinite(result) else result

    return _lifted(approximate)


def _namespace(memory):
    exact = ("ceil", "copysign", "floor", "fmod", "isinf", "isnan", "signbit", "sqrt", "trunc")
    libdevice = {name: _lifted(getattr(np, name)) for name in exact}
    libdevice |= {name: _a_place_short(getattr(np, name)) for name in ("hypot", "log10", "log2")}
    libdevice |= {"nearbyint": _lifted(np.rint), "pow": _a_place_short(np.power)}
    dtypes = ("float32", "float64", "int8", "int32", "int64", "uint64")
    tl = types.SimpleNamespace(
        **{name: getattr(np, name) for name in dtypes},
        int1=np.bool_,
        constexpr=None,
        arange=lambda *_: _Value(np.int32(0)),
        program_id=lambda _: _Value(np.int32(0)),
        full=lambda shape, number, dtype: _Value(dtype(number)),
        broadcast_to=_Value.broadcast_to,
        where=lambda condition, a, b: _Value(_plain(a if _plain(condition) else b)),
        load=lambda address, *_, **__: _Value(memory[int(address.number)]),
        store=lambda address, value, _: memory.update({int(address.number): value.number}),
    )
    return {
        "tl": tl,
        "libdevice": types.SimpleNamespace(**libdevice),
        "tl_math": types.SimpleNamespace(abs=_lifted(np.abs)),
        "triton_helpers": types.SimpleNamespace(remainder_integer=_lifted(np.remainder)),
    }


def _address(tensor):
    return tensor.untyped_storage()._cdata + tensor.storage_offset()


def on_cuda(program, make_input, compiler, **options):
    """A function from the items of the one input to the values of the 0-d results."""
    launches, inputs, stand_ins = [], [], fake_inductor._stand_ins()

    def triton(name, source, **_):
        if name.startswith("triton_for_"):  # it only stacks the flags of the checks
            return types.SimpleNamespace(run=lambda *args, **_: None)
        code = compile(source.partition("@triton.jit\n")[2], name, "exec")
        return types.SimpleNamespace(run=lambda *args, **_: launches.append((name, code, args)))

    def make():
        inputs.append(make_input())
        return inputs

    stand_ins["async_compile"].triton = triton
    with mock.patch.object(fake_inductor, "_stand_ins", lambda: stand_ins):
        run = simulate(program, make, compiler, calls=1, **options)
    assert len(run.graphs) == 1

    def call(items):
        memory = dict(enumerate(np.array(items), start=_address(inputs[0])))
        scope = _namespace(memory)
        for name, code, args in launches:
            exec(code, scope)
            numbers = (arg if isinstance(arg, int) else _address(arg) for arg in args)
            with np.errstate(all="ignore"):
                scope[name](*(_Value(np.int64(number)) for number in numbers), XBLOCK=1)
        return [memory[_address(result)].item() for result in run.result]

    return call
