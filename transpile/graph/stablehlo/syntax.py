"""How types, literals and attributes are spelt in MLIR."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch

Number: TypeAlias = bool | int | float
Shape: TypeAlias = tuple[int, ...]

ELEMENTS = {
    torch.bool: "i1",
    torch.uint8: "ui8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
}
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The signed integer type of each width in bytes."""


def tensor_type(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape)}{ELEMENTS[dtype]}>"


def dense(tensor: torch.Tensor) -> str:
    body = _nested(tensor) if tensor.numel() else ""
    return f"dense<{body}> : {tensor_type(tensor.dtype, tensor.shape)}"


def array(numbers: Iterable[int]) -> str:
    body = ", ".join(map(str, numbers))
    return f"array<i64: {body}>" if body else "array<i64>"


def pairs(rows: Sequence[tuple[int, int]]) -> str:
    return dense(torch.tensor(rows, dtype=torch.int64, device="cpu"))


def _nested(tensor: torch.Tensor) -> str:
    if tensor.dim():
        return f"[{', '.join(map(_nested, tensor.unbind()))}]"
    if tensor.is_complex():
        return f"({_nested(tensor.real)}, {_nested(tensor.imag)})"
    value = tensor.item()
    if not isinstance(value, float):
        return str(value).lower()
    if math.isfinite(value):
        digits, e, exponent = repr(value).partition("e")
        return f"{digits}{'' if '.' in digits else '.0'}{e}{exponent}"
    # MLIR has no name for NaN or infinity, and takes their bits.
    width = tensor.element_size()
    return f"0x{int(tensor.view(SIGNED[width])) % (1 << 8 * width):X}"
