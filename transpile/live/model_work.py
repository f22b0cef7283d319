"""Tells the model's own work, which is worth a graph, from the bookkeeping around it."""

from __future__ import annotations

import ast
import inspect
import math
import textwrap
from collections.abc import Iterable
from types import CodeType, FunctionType

import torch
from torch.fx import Node

from transpile.live.files import TORCH, is_installed, is_internal
from transpile.live.state.scopes import MODEL
from transpile.live.state.walk import Walk, dict_of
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
    return count_elements(objects) <= _MOST_ELEMENTS


def count_elements(objects: Iterable[object]) -> int:
    tensors = {id(one): one for one in objects if isinstance(one, torch.Tensor)}
    return sum(map(_elements, tensors.values()))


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


def member(owner: object, name: str) -> object:
    """A tensor stands for its own attributes, and any object for its properties."""
    is_property = isinstance(inspect.getattr_static(owner, name, None), property)
    if is_property or isinstance(owner, torch.Tensor):
        return owner
    found = dict(dict_of(owner) or {})
    if isinstance(owner, torch.nn.Module):
        found.update([*owner.named_children(), *owner.named_parameters(recurse=False)])
    return found.get(name)


def may_call_model(code: CodeType, owner: object, seen: set[CodeType]) -> bool:
    """Whether a method of `owner` leads to its weights, or to a method of the program's own."""
    if code in seen or code.co_filename.startswith(TORCH):
        return False
    seen.add(code)
    try:
        found = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError):
        return True
    called = [node.func for node in found if isinstance(node, ast.Call)]
    named = (member(owner, name) for name in _names_on_self(found))
    members = (one for one in named if one is not owner)
    if not is_installed(code.co_filename) or any(map(_is_self, called)):
        return True
    if has_weights(one for one in members if isinstance(one, torch.nn.Module | torch.Tensor)):
        return True
    methods = (inspect.getattr_static(type(owner), name, None) for name in _names_on_self(called))
    functions = (inspect.unwrap(one) for one in methods if inspect.isfunction(one))
    return any(may_call_model(one.__code__, owner, seen) for one in functions)


def _names_on_self(found: Iterable[ast.AST]) -> set[str]:
    return {one.attr for one in found if isinstance(one, ast.Attribute) and _is_self(one.value)}


def _is_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"


def _reached(objects: Iterable[object]) -> Iterable[object]:
    return Walk([(str(at), one) for at, one in enumerate(objects)], MODEL).objects.values()


def _is_optimizer(value: object) -> bool:
    return issubclass(type(value), torch.optim.Optimizer)


def _elements(tensor: torch.Tensor) -> int:
    is_unknown = tensor.is_nested or torch.nn.parameter.is_lazy(tensor)
    return _MOST_ELEMENTS if is_unknown else math.prod(map(nodes.likely_size, tensor.shape))
