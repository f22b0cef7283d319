"""Sign analysis: tells from the graph alone that a value cannot be below zero."""

from __future__ import annotations

import torch
from torch.fx import Node

from transpile.runtime._private import nodes

_NEVER_NEGATIVE = {"abs", "exp", "linalg_norm", "linalg_vector_norm", "norm", "sqrt", "std", "var"}
_KEEP_SIGNS = {"add", "detach", "full", "mean", "mul", "reshape", "sum", "to", "truediv", "where"}


def is_never_negative(node: Node) -> bool:
    return all(map(_keeps_signs, nodes.ancestors([node], stop=_needs_no_operands)))


def _is_unwritten_call(node: Node) -> bool:
    value = nodes.example(node)
    return nodes.is_call(node) and torch.is_tensor(value) and not nodes.version(value)


def _needs_no_operands(node: Node) -> bool:
    if getattr(nodes.example(node), "dtype", None) == torch.bool:
        return True
    is_listed = _is_unwritten_call(node) and nodes.name_of(node) in _NEVER_NEGATIVE
    return is_listed and nodes.example(node).is_floating_point()


def _keeps_signs(node: Node) -> bool:
    if not _is_unwritten_call(node) or (name := nodes.name_of(node)) not in _KEEP_SIGNS:
        return False
    numbers = (x for x in (*node.args, *node.kwargs.values()) if isinstance(x, int | float))
    # Ints may wrap, unless they only count flags.
    sources = {getattr(nodes.example(source), "dtype", None) for source in node.all_input_nodes}
    is_copy = name in {"detach", "reshape", "to"} and sources == {nodes.example(node).dtype}
    may_wrap = not (nodes.example(node).is_floating_point() or is_copy or sources <= {torch.bool})
    return not may_wrap and all(number >= 0 for number in numbers)
