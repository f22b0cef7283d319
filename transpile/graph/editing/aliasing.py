"""Alias analysis: which nodes share memory, and whether two more safely could."""

from __future__ import annotations

import enum
import operator
from collections.abc import Container

import torch
from torch.fx import Graph, Node

from transpile.graph._private import fakes
from transpile.graph._private.schemas import aten_name, schema_of
from transpile.graph.editing import purity
from transpile.graph.editing.goal import Goal

aten = torch.ops.aten
RESHAPES = {aten.view.default, aten._unsafe_view.default}
_ADDRESSING = {"_reshape_alias", "set", "sym_storage_offset"}
_SAVE_NOTHING = {"_to_copy", "add", "cat", "clone", "mean", "neg", "sub", "sum", "where"}


class _Use(enum.Flag):
    NONE = 0
    BORROWED = enum.auto()
    """It is an input or a constant."""
    CHANGING = enum.auto()
    """It is borrowed, and its owner may write to it between the forward and the backward pass."""
    ESCAPES = enum.auto()
    """It reaches the caller, or an operator whose inside we cannot see."""
    SAVED = enum.auto()
    """The backward pass reads it, so it must not reach a caller who may write to it."""
    WRITTEN = enum.auto()
    ADDRESSED = enum.auto()
    """`as_strided` reads it, and may reach past its elements."""
    RESHAPED = enum.auto()
    """A `view` needs its strides."""


class Memory:
    """Sets of nodes that share memory, each with its uses. Uses are only ever added."""

    def __init__(self, graph: Graph, goal: Goal, folded: Container[object]) -> None:
        self._parents: dict[Node, Node] = {}
        self._uses: dict[Node, _Use] = {}
        self._goal, self._folded = goal, folded
        self._with_gradient: set[Node] = set()
        for node in graph.nodes:
            self.note(node)
        inputs = graph.find_nodes(op="placeholder")
        if not goal.are_inputs_fixed and any(map(self.is_written, inputs)):
            for node in inputs:  # Nothing checks that they are apart.
                self._add(node, _Use.WRITTEN)

    def note(self, node: Node) -> None:
        if node.op in ("placeholder", "get_attr"):
            self._add(node, _Use.BORROWED)
            self._add(node, _Use.NONE if node.target in self._folded else _Use.CHANGING)
        if base := viewed_by(node):
            self._parents[node] = self._root(base)
        use, is_backward = _use_by(node), purity.is_backward(node)
        for source in node.all_input_nodes:
            is_saved = is_backward and not purity.is_backward(source)
            if use or is_saved:
                self._add(source, use | _Use.SAVED if is_saved else use)
        for source in purity.written_by(node):
            self._add(source, _Use.WRITTEN)
        if self._goal.keeps_gradients and self._is_recorded(node):
            self._with_gradient.add(node)
            if node.op == "call_function" and not base and aten_name(node) not in _SAVE_NOTHING:
                for saved in (node, *node.all_input_nodes):
                    self._add(saved, _Use.SAVED)

    def _is_recorded(self, node: Node) -> bool:
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return bool(getattr(held, "requires_grad", False))
        if node.op == "placeholder":
            return bool(getattr(fakes.value_of(node), "requires_grad", False))
        is_reached = not self._with_gradient.isdisjoint(node.all_input_nodes)
        return is_reached and aten_name(node) != "detach" and fakes.is_differentiable(node)

    def has_gradient(self, node: Node) -> bool:
        """Whether autograd, when it sees the graph later, sends a gradient through it."""
        return node in self._with_gradient

    def is_written(self, node: Node) -> bool:
        return _Use.WRITTEN in self._uses_of(node)

    def is_addressed(self, node: Node) -> bool:
        return _Use.ADDRESSED in self._uses_of(node)

    def escapes(self, node: Node) -> bool:
        return _Use.ESCAPES in self._uses_of(node)

    def can_share(self, old: Node, new: Node) -> bool:
        """Whether nobody can tell if `old`'s users get `new`'s memory."""
        if _is_result(old) and (new.op != "call_function" or _is_result(new)):
            return False  # They would be one object.
        if not fakes.tensors_in(fakes.value_of(old)) or self._root(old) is self._root(new):
            return True
        ours, theirs = self._uses_of(old), self._uses_of(new)
        if _Use.WRITTEN in ours | theirs or _Use.ADDRESSED in ours:
            return False
        if _Use.RESHAPED in ours and _Use.BORROWED in theirs and not self._goal.are_inputs_fixed:
            return False
        # A `where` is how a branch was written, not a copy that protects a value.
        if _Use.SAVED in ours and _Use.CHANGING in theirs and aten_name(old) != "where":
            return False
        if _Use.ESCAPES in ours:
            # Autograd forbids writes to a view that a compiled function returns.
            is_whole = not (_is_view(old) or _is_view(new))
            return is_whole and not theirs & (_Use.BORROWED | _Use.ESCAPES | _Use.SAVED)
        return not (_Use.SAVED in ours and _Use.ESCAPES in theirs and _Use.BORROWED not in theirs)

    def join(self, old: Node, new: Node) -> None:
        ours, theirs = self._root(old), self._root(new)
        if ours is not theirs:
            self._add(theirs, self._uses_of(ours))
            self._parents[ours] = theirs

    def _add(self, node: Node, use: _Use) -> None:
        self._uses[self._root(node)] = self._uses_of(node) | use

    def _uses_of(self, node: Node) -> _Use:
        return self._uses.get(self._root(node), _Use.NONE)

    def _root(self, node: Node) -> Node:
        root = node
        while root in self._parents:
            root = self._parents[root]
        while node is not root:
            self._parents[node], node = root, self._parents[node]
        return root


def viewed_by(node: Node) -> Node | None:
    """The operand whose memory the node's value lies in. A tuple counts as one block."""
    first = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(first, Node):
        return None
    if node.target is operator.getitem or node.target in RESHAPES:
        return first
    schema = schema_of(node.target)
    if schema and (schema.is_view or schema.written[:1] == schema.parameters[:1]):
        return first
    return first if fakes.share_memory(fakes.value_of(node), fakes.value_of(first)) else None


def _is_view(node: Node) -> bool:
    base = viewed_by(node)
    return base is not None and (node.target is not operator.getitem or _is_view(base))


def _is_result(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _use_by(node: Node) -> _Use:
    if (schema := schema_of(node.target)) is None:
        return _Use.NONE if purity.is_pure(node) else _Use.ESCAPES
    if "as_strided" in schema.name or schema.name in _ADDRESSING:
        return _Use.ADDRESSED
    if node.target in RESHAPES or schema.name in ("view", "view_as_complex"):
        return _Use.RESHAPED
    return _Use.NONE if aten_name(node) or purity.is_pure(node) else _Use.ESCAPES
