"""Adds operators to the graph of a finished program."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._private import nodes, recorded_nodes


def is_in_transform(node: Node) -> bool:
    """As of `vmap`, whose values no operator can take once it has ended."""
    return nodes.is_wrapped(list(map(recorded_nodes.held_by, (node, *node.all_input_nodes))))


class Inserter:
    """Calls of it go ahead of `position`, and belong to the line and module of `like`."""

    def __init__(self, root: GraphModule, position: Node, like: Node | None = None) -> None:
        self._root, self._position = root, position
        self._meta = recorded_nodes.origin_of(like or position)

    @functools.cached_property
    def _mode(self) -> Any:
        return recorded_nodes.fake_mode_of(self._root)

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        with self._position.graph.inserting_before(self._position):
            node = self._position.graph.call_function(target, args, kwargs)
        with self._mode:
            value = target(*torch.fx.map_arg(args, recorded_nodes.held_by), **kwargs)
        node.meta = self._meta | {"val": value}
        return node

    def item_of(self, results: Node, index: int) -> Node:
        return self(operator.getitem, results, index)

    def tensor_of(self, number: Any, dtype: torch.dtype, beside: Node | None = None) -> Node:
        """A 0-d tensor, on the CPU or on the device of `beside`."""
        device = recorded_nodes.held_by(beside).device if beside else torch.device("cpu")
        return self(torch.ops.aten.scalar_tensor.default, number, dtype=dtype, device=device)
