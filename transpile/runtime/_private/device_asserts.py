"""Keeps kernels that run while compiling from setting off a device-side assert.

On the CPU, a bad index raises. On CUDA it asserts, which ends the process's use of the GPU.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from transpile.runtime._private import nodes

# These assert on floats or masks. For all others it takes a tensor of integers.
_CHECK_VALUES = {
    *("_assert_async", "bernoulli", "binary_cross_entropy", "index_put", "masked_scatter"),
    *("multinomial", "poisson"),
}
_INDICES = torch.int32, torch.int64


def is_on_device(values: object) -> bool:
    return any(tensor.device.type not in ("cpu", "meta") for tensor in nodes.tensors_in(values))


def raised_on_cpu(values: object) -> contextlib.AbstractContextManager[object]:
    """Inside, an operator that would assert raises the CPU's error, and is not launched.

    `values` are the real or fake tensors in play. If none is on a device, this does nothing.
    """
    return _CpuFirst() if is_on_device(values) else contextlib.nullcontext()


class _CpuFirst(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            args = tree_map_only(GraphModule, lambda body: functools.partial(_run, body), args)
        elif _may_assert(func, tree_leaves((args, kwargs))):
            _try_on_cpu(func, args, kwargs)
        return func(*args, **kwargs)


def _run(body: Callable[..., object], *args: object) -> object:
    with _CpuFirst():
        return body(*args)


def _may_assert(func: Any, operands: list[object]) -> bool:
    if func.namespace != "aten" or func.is_view or torch.Tag.pointwise in func.tags:
        return False
    has_indices = any(getattr(operand, "dtype", None) in _INDICES for operand in operands)
    checks_values = func.overloadpacket.__name__.removesuffix("_") in _CHECK_VALUES
    return (has_indices or checks_values) and is_on_device(operands)


def _try_on_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    kwargs = {name: value for name, value in kwargs.items() if name not in ("device", "generator")}
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("cpu", copy=True), (args, kwargs))
    # The CPU may have no such kernel, as for the backward of flash attention.
    with torch.random.fork_rng([]), contextlib.suppress(NotImplementedError):
        func(*args, **kwargs)
