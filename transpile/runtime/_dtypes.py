"""Fake tensors accept dtypes that real kernels reject, so this asks a real one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from transpile.runtime._private import nodes
from transpile.runtime._private.nodes import Call

# Their results are as large as their arguments say, whatever the size of their inputs.
_LARGE = ("arange", "empty", "eye", "linspace", "repeat", "upsample", "_fft", "_unsafe_view")
_USUAL = torch.float32


def fails_for_its_dtypes(call: Call) -> bool:
    """Whether the operator fails on one-element tensors, and would not with float32 ones.

    That catches a scalar that overflows float16, operands that disagree, and arithmetic on masks.
    """
    dtypes = {tensor.dtype for tensor in nodes.tensors_in(list(call.arguments.values()))}
    dtypes.update(value for value in call.arguments.values() if isinstance(value, torch.dtype))
    is_large = any(word in call.name for word in _LARGE)
    if dtypes <= {_USUAL} or call.is_view or is_large or call.namespace != "aten":
        return False
    return not _runs(call, lambda dtype: dtype) and (
        _runs(call, lambda dtype: dtype if dtype == torch.bool else _USUAL)
        or _runs(call, lambda _: _USUAL)
    )


def _runs(call: Call, convert: Callable[[torch.dtype], torch.dtype]) -> bool:
    def tiny(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.ones([1] * value.dim(), dtype=convert(value.dtype), device=value.device)
        if isinstance(value, list | tuple):
            return [tiny(item) for item in value]
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return 1
        return convert(value) if isinstance(value, torch.dtype) else value

    try:
        with nodes.with_real_tensors(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            arguments = {name: tiny(value) for name, value in call.arguments.items()}
            if "size" in arguments:
                arguments["size"] = [1] * len(arguments["size"])
            call.operator(**arguments)
    except Exception:
        return False
    return True
