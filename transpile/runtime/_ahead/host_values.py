"""Calls a function on copies, and gives its results in the form that a graph takes."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import torch

from transpile.runtime._ahead import self_contained
from transpile.runtime._ahead.host_libraries import is_array
from transpile.runtime._ahead.self_contained import Unfit
from transpile.runtime._private import nodes
from transpile.runtime._prologue.draws import Draws


def call(draws: Draws | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Raises `Unfit` where the caller would have seen a write or an alias."""
    copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def shown(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(shown, value))
        if torch.is_tensor(value):
            return copies.setdefault(id(value), (value, value.clone()))[1]
        return self_contained.shown(draws, value)

    with torch.inference_mode(False):  # for the version counters
        result = shown(function)(*map(shown, args), **{k: shown(one) for k, one in kwargs.items()})
    given = [copy for _, copy in copies.values()]
    # No version counter sees a write through NumPy.
    if any(nodes.versions(given)) or not all(itertools.starmap(torch.equal, copies.values())):
        raise Unfit
    spans = sorted(filter(None, map(_span, [*given, *_parts(result, set())])))
    if any(first[1] > second[0] for first, second in itertools.pairwise(spans)):
        raise Unfit
    return result


def _parts(result: Any, lists: set[int]) -> list[Any]:
    """The tensors and arrays."""
    if type(result) in (list, tuple) and id(result) not in lists:
        lists.update([id(result)] if type(result) is list else [])
        return [part for item in result for part in _parts(item, lists)]
    if type(result) is torch.Tensor and not result.requires_grad:
        return [result]
    if is_array(result) and (result.flags.writeable or not result.ndim):  # not an argument's view
        return [result] if result.ndim else []
    if isinstance(result, tuple) or not self_contained.is_immutable(result):
        raise Unfit
    return []


def _span(part: Any) -> tuple[int, int] | None:
    """The addresses of the memory that it is a view of."""
    while is_array(part) and (is_array(part.base) or torch.is_tensor(part.base)):
        part = part.base
    if torch.is_tensor(part):
        start, size = part.untyped_storage().data_ptr(), part.untyped_storage().nbytes()
    else:
        start, size = part.__array_interface__["data"][0], part.nbytes
    return (start, start + size) if size else None


def as_tensors(result: Any, with_floats: bool) -> Any:
    if type(result) in (list, tuple):
        return type(result)(as_tensors(item, with_floats) for item in result)
    if is_array(result) or (with_floats and type(result) is float):
        return torch.from_numpy(sys.modules["numpy"].array(result, order="C"))
    return result


def as_array(tensor: torch.Tensor) -> Any:
    """Dynamo holds a scalar of NumPy as a 0-d array."""
    return tensor.numpy(force=True)[()]
