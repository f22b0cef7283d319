"""torch's pytrees."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._pytree import TreeSpec as TreeSpec

flatten, leaves = _pytree.tree_flatten, _pytree.tree_leaves
LEAF = flatten(None)[1]


def map_tensors(function: Callable[[torch.Tensor], object], tree: object) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, tree)


def rebuilt(spec: TreeSpec, values: Iterator[Any]) -> Any:
    """Unlike torch's own, Dynamo can trace this for a named tuple."""
    if spec.is_leaf():
        return next(values)
    children = [rebuilt(child, values) for child in spec.children()]
    if spec.type is collections.namedtuple:
        return spec.context(*children)
    return _pytree.SUPPORTED_NODES[spec.type].unflatten_fn(children, spec.context)


def paths(tree: Any) -> list[str]:
    """Each leaf's place, as in `['a'][0]`."""
    try:
        return [_pytree.keystr(path) for path, _ in _pytree.tree_leaves_with_path(tree)]
    except ValueError:  # A class may be registered without names for its parts.
        return [f" {index}" for index in range(len(leaves(tree)))]
