"""Complex numbers and Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo import torch_releases
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, emits
from transpile.graph.stablehlo.layout import broadcast, concatenate, move, part, reshape
from transpile.graph.stablehlo.syntax import array

# The operators whose rules hold for complex numbers. Any other is an obstacle there.
_TAKE_COMPLEX = """
    _assert_tensor_metadata _conj _conj_physical _fft_c2c _fft_c2r _fft_r2c _to_copy abs add alias
    angle as_strided bmm cat clone complex constant_pad_nd copy div exp expand flip full full_like
    gather index index_select lift_fresh_copy mean mm mul neg permute polar repeat scalar_tensor
    select slice slice_scatter split_with_sizes squeeze sub sum unfold unsqueeze view
    view_as_complex view_as_real where
"""


def takes_complex(name: str) -> bool:
    return name.split(".")[1] in _TAKE_COMPLEX.split() and name != "aten.view.dtype"


@emits("complex")
def complex_(call: Call, real: Value, imaginary: Value) -> Value:
    parts = [broadcast(real, call.shape), broadcast(imaginary, call.shape)]
    return call.builder.one("complex", parts, call.dtype, call.shape)


@emits("polar")
def polar(call: Call, size: Value, angle: Value) -> Value:
    return complex_(call, *(e.multiply(size, e.apply(name, angle)) for name in ("cosine", "sine")))


@emits("view_as_complex")
def view_as_complex(call: Call, x: Value) -> Value:
    halves = (part(x, x.rank - 1, range(at, at + 1)) for at in (0, 1))
    return complex_(call, *(reshape(half, call.shape) for half in halves))


@emits("view_as_real")
def view_as_real(call: Call, x: Value) -> Value:
    halves = [reshape(e.to_real(name, x), (*x.shape, 1)) for name in ("real", "imag")]
    return concatenate(halves, x.rank)


@emits("_conj _conj_physical")
def conjugate(call: Call, x: Value) -> Value:
    return complex_(call, e.to_real("real", x), e.apply("negate", e.to_real("imag", x)))


@emits("angle")
def angle(call: Call, x: Value) -> Value:
    if x.dtype.is_complex:
        return e.apply("atan2", e.to_real("imag", x), e.to_real("real", x))
    x = call.widened(x)
    is_negative = e.has_sign(x) if torch_releases.gives_negative_zero_an_angle() else e.less(x, 0)
    return e.select(e.is_nan(x), x, e.multiply(e.convert(is_negative, x.dtype), math.pi))


@emits("_fft_c2c")
def fft(call: Call, x: Value, dims: Sequence[int], scaling: int, forward: bool) -> Value:
    for axis in dims:
        x = _transform(x, "FFT" if forward else "IFFT", axis, x.shape[axis])
    return _scaled(x, [x.shape[axis] for axis in dims], scaling, forward)


@emits("_fft_r2c")
def real_fft(call: Call, x: Value, dims: Sequence[int], scaling: int, one_sided: bool) -> Value:
    if not one_sided:
        return fft(call, call.cast(x), dims, scaling, forward=True)
    half = _transform(x, "RFFT", dims[-1], x.shape[dims[-1]])
    whole = fft(call, half, dims[:-1], 0, forward=True)
    return _scaled(whole, [x.shape[axis] for axis in dims], scaling, forward=True)


@emits("_fft_c2r")
def inverse_real_fft(call: Call, x: Value, dims: Sequence[int], scaling: int, size: int) -> Value:
    x = part(x, dims[-1], range(size // 2 + 1))
    for axis in dims[:-1]:
        x = _transform(x, "IFFT", axis, x.shape[axis])
    x = _transform(x, "IRFFT", dims[-1], size)
    return _scaled(x, [x.shape[axis] for axis in dims], scaling, forward=False)


def _transform(x: Value, kind: str, axis: int, length: int) -> Value:
    x = move(x, axis, 1, x.rank - 1)
    result = x.builder.one(
        "fft",
        [x],
        x.dtype.to_real() if kind == "IRFFT" else x.dtype.to_complex(),
        (*x.shape[:-1], length // 2 + 1 if kind == "RFFT" else length),
        fft_type=f"#stablehlo<fft_type {kind}>",
        fft_length=array([length]),
    )
    return move(result, x.rank - 1, 1, axis)


def _scaled(x: Value, lengths: Sequence[int], scaling: int, forward: bool) -> Value:
    """torch divides by 1, the root of the length, or the length. An inverse has done the last."""
    factor = math.prod(lengths) ** ((not forward) - scaling / 2)
    return x if factor == 1 else e.multiply(x, factor)
