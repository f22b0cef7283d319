"""`TensorType`: the shape, dtype and device that an operator's `kernel` works on."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class DataDependentSize:
    """Axes that share one of these have the same size."""

    at_most: int | None

    def __repr__(self) -> str:
        return "?" if self.at_most is None else f"<={self.at_most}"


@dataclass(frozen=True, init=False, repr=False)
class TensorType:
    """A tensor's shape, dtype and device. Under dynamic shapes, a size may be symbolic.

    A result without a device is on that of the operator's first tensor, or else on the CPU.
    """

    shape: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device | None

    def __init__(
        self,
        shape: Iterable[int | DataDependentSize],
        dtype: torch.dtype,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(shape, Iterable) or isinstance(shape, str | torch.Tensor):
            raise TypeError(f"shape must be a sequence of sizes, not {type(shape).__name__}")
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
        sizes = tuple(
            size if isinstance(size, DataDependentSize) else _size(size, f"axis {axis} of shape")
            for axis, size in enumerate(shape)
        )
        place = None if device is None else torch.device(device)
        vars(self).update(shape=sizes, dtype=dtype, device=place)

    @staticmethod
    def data_dependent(at_most: int | None = None) -> DataDependentSize:
        """A size that only the implementation can tell."""
        return DataDependentSize(None if at_most is None else _size(at_most, "at_most"))

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"


def type_of(tensor: torch.Tensor) -> TensorType:
    """Skips the checks, since it runs on every call."""
    found = object.__new__(TensorType)
    vars(found).update(shape=tuple(tensor.shape), dtype=tensor.dtype, device=tensor.device)
    return found


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _size(size: Any, role: str) -> Any:
    if isinstance(size, torch.SymInt):
        return size
    if isinstance(size, bool | torch.Tensor) or not hasattr(size, "__index__"):
        raise TypeError(f"{role} must be an int, not {size!r}")
    if size < 0:
        raise ValueError(f"{role} is {size}; for an unknown size, use TensorType.data_dependent()")
    return operator.index(size)
