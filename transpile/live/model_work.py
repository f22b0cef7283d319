"""Tells the model's own work, which is worth a graph, from the bookkeeping around it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from types import CodeType, FunctionType

import torch
from torch.fx import Node

from transpile.live.files import is_installed, is_internal
from transpile.live.state.scopes import MODEL
from transpile.live.state.walk import Walk
from transpile.runtime._private import nodes

_MOST_ELEMENTS = 2**18
"""A pointwise operator on these takes about as long on a CPU as the call of a compiled graph."""
_MOST_OPERATORS = 10


def is_weight(value: object) -> bool:
    if not issubclass(type(value), torch.Tensor):
        return False
    tensor: torch.Tensor = value  # type: ignore[assignment]
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def has_weights(objects: Iterable[object]) -> bool:
    return any(is_weight(one) or _is_optimizer(one) for one in _reached(objects))


def may_run_model(objects: Iterable[object]) -> bool:
    """Whether they hold weights, or one of them is a function of the program's own."""
    objects = list(objects)
    codes = (one.__code__ if type(one) is FunctionType else one for one in objects)
    files = (one.co_filename for one in codes if type(one) is CodeType)
    return not all(is_installed(f) or is_internal(f) for f in files) or has_weights(objects)


def has_optimizer(objects: Iterable[object]) -> bool:
    return any(map(_is_optimizer, objects))


def are_small(objects: Iterable[object]) -> bool:
    tensors = {id(one): one for one in nodes.tensors_in(list(objects))}
    return sum(map(_elements, tensors.values())) <= _MOST_ELEMENTS


def uses_weights(calls: Iterable[Node]) -> bool:
    inputs = (one for node in calls for one in node.all_input_nodes if not nodes.is_call(one))
    return any(map(is_weight, nodes.tensors_of(inputs)))


def is_light(calls: Iterable[Node]) -> bool:
    """Whether eager mode runs these nodes about as fast as a graph of their own would."""
    calls = list(filter(nodes.is_call, calls))
    work = [node for node in calls if not all(map(nodes.is_view, nodes.tensors_of([node])))]
    touched = nodes.tensors_of(one for node in work for one in (node, *node.all_input_nodes))
    is_nested = any(map(nodes.is_higher_order, calls))
    return (
        len(work) <= _MOST_OPERATORS
        and are_small(touched)
        and not (is_nested or uses_weights(calls))
    )


def _reached(objects: Iterable[object]) -> Iterable[object]:
    return Walk([(str(at), one) for at, one in enumerate(objects)], MODEL).objects.values()


def _is_optimizer(value: object) -> bool:
    return issubclass(type(value), torch.optim.Optimizer)


def _elements(tensor: torch.Tensor) -> int:
    return _MOST_ELEMENTS if tensor.is_nested else math.prod(map(nodes.likely_size, tensor.shape))
