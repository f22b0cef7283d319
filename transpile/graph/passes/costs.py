"""The cost model, in units of one floating-point operation of a matrix product."""

from __future__ import annotations

import math
import weakref

import torch
from torch.fx import Node
from torch.utils.flop_counter import FlopCounterMode

from transpile.graph._private import fakes
from transpile.graph._private.schemas import arguments_of, aten_name, schema_of

CALL = 100_000
"""Of any call, however small."""
TRAFFIC = 10
"""Of reading or writing one element."""
_SELECT = {"cpu": 100}
_SELECT_ON_ACCELERATOR = 2000
_PRODUCTS = ("mm", "mv", "matmul", "linear", "conv", "einsum")
_counts = weakref.WeakKeyDictionary[Node, int]()


def of_call(node: Node) -> int:
    schema = schema_of(node.target)
    if schema is None or schema.is_view:
        return CALL
    touched = (fakes.value_of(one) for one in (node, *node.all_input_nodes))
    return CALL + flops(node) + TRAFFIC * sum(map(_elements, fakes.tensors_in(list(touched))))


def of_select(tensor: torch.Tensor) -> int:
    return CALL + _elements(tensor) * _SELECT.get(tensor.device.type, _SELECT_ON_ACCELERATOR)


def flops(node: Node) -> int:
    """Of a matrix product, a convolution or attention. Zero for everything else."""
    name = aten_name(node)
    if "scaled_dot_product" in name:
        query, key = (fakes.value_of(arguments_of(node)[role]) for role in ("query", "key"))
        return 4 * _elements(query) * int(fakes.likely(key.shape[-2]))
    if not any(part in name for part in _PRODUCTS):
        return 0
    if node not in _counts:
        _counts[node] = _count(node)
    return _counts[node]


def _elements(tensor: torch.Tensor) -> int:
    return math.prod(map(fakes.likely, tensor.shape))


def _count(node: Node) -> int:
    try:
        with fakes.really(), FlopCounterMode(display=False) as counter:
            args, kwargs = fakes.meta_arguments(node)
            node.target(*args, **kwargs)  # type: ignore[operator]
    except RuntimeError:  # It has no meta kernel, or the likely sizes do not fit together.
        return 0
    return int(counter.get_total_flops())
