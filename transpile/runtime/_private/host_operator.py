"""The operator that stands for a pure call on the host, whose results have the predicted sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from transpile.runtime._private.operators import NAMESPACE


def define(run: Callable[[str, Sequence[Tensor]], list[Tensor]]) -> Any:
    """`run` is given the text of the call. That is all there is to it, so graphs can be cached."""

    def kernel(call: str, tensors: Sequence[Tensor], *layout: Any) -> list[Tensor]:
        results = run(call, tensors)
        if [(tuple(one.shape), one.dtype) for one in results] != _expected(*layout):
            raise Misfit
        return results

    def fake(call: str, tensors: Sequence[Tensor], *layout: Any) -> list[Tensor]:
        return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in _expected(*layout)]

    _library.define(
        "host(str call, Tensor[] tensors, SymInt[] sizes, int[] ranks, str dtypes) -> Tensor[]",
        tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag),
    )
    _library.impl("host", kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::host", fake, lib=_library)
    return getattr(torch.ops, NAMESPACE).host.default


class Misfit(Exception):
    """A result has another shape or dtype than the graph was made for."""


def _expected(sizes: Sequence[int], ranks: Sequence[int], dtypes: str) -> list[tuple[Any, ...]]:
    rest, names = iter(sizes), (name.removeprefix("torch.") for name in dtypes.split())
    shapes = (tuple(itertools.islice(rest, rank)) for rank in ranks)
    return [(shape, getattr(torch, name)) for shape, name in zip(shapes, names, strict=True)]


_library = torch.library.Library(NAMESPACE, "FRAGMENT")
