"""Checks dtypes on a real kernel, since fake tensors accept some that kernels reject."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from transpile.runtime._private import device_asserts, nodes
from transpile.runtime._private.replays import Call

# Their results are as large as their arguments say, whatever the size of their inputs.
_LARGE = ("arange", "empty", "eye", "linspace", "repeat", "upsample", "_fft", "_unsafe_view")
# A made-up index could set off a device-side assert, and a lookup takes every dtype anyway.
_INDICES = {"index", "indices", "sorter"}
_USUAL = torch.float32

_Convert = Callable[[torch.dtype], torch.dtype]
_TO_USUAL: tuple[_Convert, ...] = (
    lambda dtype: dtype if dtype == torch.bool else _USUAL,
    lambda _: _USUAL,
)


def fails_for_its_dtypes(call: Call) -> bool:
    """Whether the operator fails on one-element tensors, and would not with float32 ones.

    That catches a scalar that overflows float16, operands that disagree, and arithmetic on masks.
    """
    operands = call.operands
    dtypes = {tensor.dtype for tensor in operands}
    dtypes.update(value for value in call.arguments.values() if isinstance(value, torch.dtype))
    is_large = any(word in call.name for word in _LARGE)
    is_lookup = any(nodes.tensors_in(call.arguments.get(name)) for name in _INDICES)
    if dtypes <= {_USUAL} or call.is_view or is_large or is_lookup or call.namespace != "aten":
        return False
    # Only the device knows which dtypes it takes. But its kernels may trust sizes that do not fit,
    # so it gets only those that the CPU has accepted.
    if device_asserts.is_on_device(operands) and not any(
        _runs(call, convert, "cpu") for convert in (_same, *_TO_USUAL)
    ):
        return False
    return not _runs(call, _same) and any(_runs(call, convert) for convert in _TO_USUAL)


def _same(dtype: torch.dtype) -> torch.dtype:
    return dtype


def _runs(call: Call, convert: _Convert, device: str | None = None) -> bool:
    def tiny(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            dtype = convert(value.dtype)
            return torch.ones([1] * value.dim(), dtype=dtype, device=device or value.device)
        if isinstance(value, list | tuple):
            return [tiny(item) for item in value]
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return 1
        if isinstance(value, torch.device):
            return torch.device(device or value)
        return convert(value) if isinstance(value, torch.dtype) else value

    try:
        with (
            nodes.with_real_tensors(),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", torch.float16, enabled=False),
        ):
            arguments = {name: tiny(value) for name, value in call.arguments.items()}
            if "size" in arguments:
                arguments["size"] = [1] * len(arguments["size"])
            call.operator(**arguments)
    except Exception:
        return False
    return True
