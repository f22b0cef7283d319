"""Sample inputs for verification."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from transpile.graph._private import fakes

_SPECIAL = 0.0, -0.0, math.inf, -math.inf, math.nan


def samples_for(
    module: GraphModule, given: Mapping[str, Any], fixed: set[str], with_specials: bool
) -> list[list[Any]]:
    """The given inputs, and others that may take other arms. Both are by placeholder name."""
    generator = torch.Generator().manual_seed(0)
    inputs = module.graph.find_nodes(op="placeholder")
    first = [
        given[node.name] if node.name in given else made_up(fakes.value_of(node), generator)
        for node in inputs
    ]

    def varied(change: Any) -> list[Any]:
        pairs = zip(inputs, first, strict=True)
        return [
            value if node.name in fixed or not _can_vary(value) else copy_of(value, change(value))
            for node, value in pairs
        ]

    def sprinkled(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype == torch.bool:
            return tensor
        draws = torch.randint(len(_SPECIAL) * 4, tensor.shape, generator=generator)
        special = torch.tensor(_SPECIAL)[draws % len(_SPECIAL)].to(tensor)
        return torch.where(draws.to(tensor.device) < len(_SPECIAL), special, tensor)

    def positive(tensor: torch.Tensor) -> torch.Tensor:
        is_mask = tensor.dtype == torch.bool
        return torch.ones_like(tensor) if is_mask else made_up(tensor, generator).abs()

    def negative(tensor: torch.Tensor) -> torch.Tensor:
        return ~positive(tensor) if tensor.dtype == torch.bool else -positive(tensor)

    return [first, *map(varied, [positive, negative, sprinkled][: 2 + with_specials])]


def _can_vary(value: object) -> bool:
    """An integer may be an index."""
    return _is_strided(value) and (value.is_floating_point() or value.dtype == torch.bool)  # type: ignore[attr-defined]


def _is_strided(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def made_up(like: Any, generator: torch.Generator) -> Any:
    """A real value of the type that the fake value `like` describes."""
    if isinstance(like, list | tuple):
        return [made_up(item, generator) for item in like]
    if not _is_strided(like):
        return fakes.likely(like)
    shape = list(map(fakes.likely, like.shape))
    if like.is_floating_point() or like.is_complex():
        return copy_of(like, torch.randn(shape, generator=generator))
    return copy_of(like, torch.full(shape, like.dtype == torch.bool))


def copy_of(like: Any, values: torch.Tensor | None = None) -> Any:
    """In new memory, with the same strides."""
    if not _is_strided(like):
        return like
    shape, strides = ([fakes.likely(n) for n in sizes] for sizes in (like.shape, like.stride()))
    tensor = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
    target, source = tensor, like.detach() if values is None else values
    for axis, stride in enumerate(strides):
        if stride == 0 and shape[axis] > 1:
            target, source = target.narrow(axis, 0, 1), source.narrow(axis, 0, 1)
    target.copy_(source)
    return tensor
