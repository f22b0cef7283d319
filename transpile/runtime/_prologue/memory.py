"""The views of a tensor in the graph so far, and the nodes that write to it."""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import nodes, surroundings
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal

_COPIES = torch.clone, torch.where
"""The runtime gives its own calls of these the fake value of an operand."""


class Memory:
    """The nodes of one graph that share a tensor's storage."""

    def __init__(self, trace: Trace, node: Node) -> None:
        self._trace, self.storage = trace, nodes.storage(nodes.example(node))
        self._is_written = bool(nodes.version(nodes.example(node)))
        while parent := self.parent(node):
            node = parent
        others = node.graph.find_nodes(op="placeholder") if node.op == "placeholder" else [node]
        self._roots = list(filter(self._holds, others))
        self.aliases = nodes.ancestors(self._roots, sources=self._views_of)

    def _holds(self, node: Node) -> bool:
        return self.storage in nodes.storages_in(nodes.example(node))

    def parent(self, node: Node) -> Node | None:
        return next(iter(self.aliases_in(node)), None)

    def aliases_in(self, view: Node) -> list[Node]:
        return [] if view.target in _COPIES else list(filter(self._holds, view.all_input_nodes))

    def _views_of(self, node: Node) -> list[Node]:
        return [user for user in node.users if self._holds(user) and user.target not in _COPIES]

    def writers_before(self, reader: Node | None) -> list[Node]:
        """Without a reader, all so far."""
        users = {user for alias in self.aliases for user in alias.users if nodes.is_call(user)}
        return sorted(one for one in users if (not reader or one < reader) and self._writes(one))

    def _writes(self, user: Node) -> bool:
        bodies = (surroundings.nodes_of_subgraph(self._trace, one) for one in user.all_input_nodes)
        if self.storage in mutations.written_by_any([user, *(n for body in bodies for n in body)]):
            return True
        return self._is_written and audit.calls_of(user) is None

    def only_root(self) -> Node:
        root, example = self._roots[0], nodes.example(self._roots[0])
        is_outer = root.op == "placeholder" and "grapharg" not in root.meta
        if (
            self._roots[1:]
            or is_outer
            or not (torch.is_tensor(example) and nodes.is_dense(example))
        ):
            raise Refusal("it is written in place through memory that the prologue cannot copy")
        return root

    def smallest_part(self, used: list[Node]) -> Node:
        """The last slice of the root that all of `used` are views of."""
        part = self.only_root()
        for views in zip(*(self.path_from(part, node) for node in used), strict=False):
            if len(set(views)) > 1 or views[0].target is not operator.getitem:
                break
            part = views[0] if torch.is_tensor(nodes.example(views[0])) else part
        return part

    def path_from(self, part: Node, node: Node) -> list[Node]:
        """The views that lead from `part` to `node`."""
        path = []
        while node is not part and (parent := self.parent(node)):
            if nodes.example(node) is not nodes.example(parent):
                path.append(node)
            node = parent
        return path[::-1]
