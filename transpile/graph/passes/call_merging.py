"""Merges two calls from opposite arms of a branch into one.

a = f(x, w)  # matters if c          a = b = f(where(c, x, y), w)
b = f(y, w)  # matters unless c
"""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from transpile.graph._private import fakes
from transpile.graph._private.schemas import arguments_of, schema_of
from transpile.graph.editing import layouts, purity
from transpile.graph.editing.editor import Editor
from transpile.graph.passes import costs
from transpile.graph.passes.conditions import WHERE, Truth, assuming, operands_of
from transpile.graph.passes.duplicates import key_of
from transpile.graph.passes.gradient_masks import is_sealed
from transpile.runtime._private.nodes import ancestors

aten = torch.ops.aten

_MOST_VIEWS = 4
_Pair = tuple[Node, Node]


def signature(node: Node) -> Hashable:
    """Equal for two calls that differ only in their tensors."""

    def operand(source: Node) -> Hashable:
        value = fakes.value_of(source)
        if not isinstance(value, torch.Tensor):
            return source
        return value.dtype, tuple(map(fakes.likely, value.shape))

    return key_of(node, operand)


class CallPair:
    """Two calls with one signature. `first` matters only if `truth` holds, `second` only if not."""

    def __init__(self, editor: Editor, first: Node, second: Node, truth: Truth) -> None:
        self._editor, self._truth = editor, truth
        self._first, self._second = first, second
        self._differing: dict[_Pair, None] = {}
        self._sources: dict[Node, None] = {truth.test: None}
        self._made: dict[_Pair, Node] = {}
        self.selects: list[Node] = []
        for pair in _operands(first, second):
            self._survey(pair)

    def gain(self) -> int:
        """Of running one call and its `where` nodes in place of two calls."""
        selects = (costs.of_select(fakes.value_of(ours)) for ours, _ in self._differing)
        gain = costs.of_call(self._first) - sum(selects)
        users = {*self._first.users, *self._second.users}
        if len(users) == 1 and operands_of(select := users.pop()):  # That one goes.
            gain += costs.of_select(fakes.value_of(select))
        return gain

    def join(self) -> Node | None:
        """Returns the one call, or None if it would not be exact."""
        editor, calls = self._editor, (self._first, self._second)
        if not self._is_exact():
            return None
        truths = self._truth, self._truth.opposite
        if editor.goal.keeps_gradients and not all(map(is_sealed, (editor, editor), calls, truths)):
            return None
        self._place = min(user for call in calls for user in call.users)
        late = self._late_sources()
        if late is None:
            return None
        for node in late:
            self._place.prepend(node)
        operands = [self._operand(pair) for pair in _operands(*calls)]
        joint = self._add_call(self._first, operands)
        if not layouts.is_alike(fakes.value_of(joint), fakes.value_of(self._first)):
            editor.discard(joint)
            return None
        handovers = [
            pair
            for call, truth in zip(calls, truths, strict=True)
            for pair in self._handovers(call, joint, truth)
        ]
        for old, new in handovers:
            editor.memory.join(old, new)
            old.replace_all_uses_with(new)
        for old, _ in handovers:
            editor.discard(old)
        return joint

    def _resolved(self, pair: _Pair) -> _Pair:
        editor, truth = self._editor, self._truth
        return assuming(editor, pair[0], truth), assuming(editor, pair[1], truth.opposite)

    def _is_one_view(self, pair: _Pair, depth: int = _MOST_VIEWS) -> bool:
        """Whether the two are the same view of what is one tensor behind its masks."""
        ours, theirs = pair
        schema = schema_of(ours.target)
        if not (depth and schema and schema.is_view and purity.is_total(ours)):
            return False
        if "as_strided" in schema.name or signature(ours) != signature(theirs):
            return False
        inner = [self._resolved(one) for one in _operands(ours, theirs)]
        return all(a is b or self._is_one_view((a, b), depth - 1) for a, b in inner)

    def _survey(self, pair: _Pair) -> None:
        ours, theirs = pair = self._resolved(pair)
        if ours is not theirs and self._is_one_view(pair):
            for inner in _operands(ours, theirs):
                self._survey(inner)
            return
        self._sources |= dict.fromkeys(pair)
        if ours is not theirs:
            self._differing[pair] = None

    def _is_exact(self) -> bool:
        editor, calls, test = self._editor, (self._first, self._second), self._truth.test
        if not layouts.is_alike(*map(fakes.value_of, calls)):
            return False
        if purity.is_backward(test) and not purity.is_backward(self._first):
            return False
        if any(map(editor.memory.is_written, (*calls, *self._sources))):
            return False
        if any(map(editor.memory.is_addressed, calls)):
            return False
        schema = schema_of(self._first.target)
        if schema is None or "as_strided" in schema.name:
            return False
        devices = {tensor.device for tensor in fakes.tensors_in(fakes.value_of(self._first))}
        if devices != {fakes.value_of(test).device}:
            return False
        condition = fakes.infer(editor.mode, aten.view.default, (test, []), {})
        for pair in self._differing:
            ours, theirs = map(fakes.value_of, pair)
            if not layouts.is_alike(ours, theirs) or ours.device != condition.device:
                return False
            if not layouts.is_alike(ours, fakes.infer(editor.mode, WHERE, (condition, *pair), {})):
                return False
        return True

    def _late_sources(self) -> list[Node] | None:
        """What the one call needs, but the graph computes after its place. None if it must stay."""
        calls, editor = {self._first, self._second}, self._editor
        late = ancestors(self._sources, stop=lambda node: node < self._place and node not in calls)
        for node in late:
            is_movable = node.op == "get_attr" or purity.is_total(node)
            if node in calls or node in editor.protected or not is_movable:
                return None
            if any(map(editor.memory.is_written, (node, *node.all_input_nodes))):
                return None
        return sorted(late)

    def _operand(self, pair: _Pair) -> Node:
        ours, theirs = pair = self._resolved(pair)
        if ours is theirs:
            return ours
        if pair not in self._made and pair in self._differing:
            self._made[pair] = self._select(self._truth, ours, theirs)
            self.selects.append(self._made[pair])
        elif pair not in self._made:
            self._made[pair] = self._add_call(ours, list(map(self._operand, _operands(*pair))))
        return self._made[pair]

    def _add_call(self, like: Node, operands: list[Node]) -> Node:
        """`like`'s call, on these nodes in the order of `_operands`."""
        schema, remaining = schema_of(like.target), iter(operands)
        assert schema is not None
        named: Any = {
            name: map_arg(value, lambda _: next(remaining)) for name, value in _sorted(like)
        }
        args = [named[name] for name in schema.parameters[: len(like.args)]]
        kwargs = {name: named[name] for name in like.kwargs}
        return self._editor.add_like(like, self._place, like.target, args, kwargs)

    def _add(self, target: Any, *args: Any) -> Node:
        return self._editor.add_like(self._first, self._place, target, args, {})

    def _select(self, truth: Truth, then: Node, otherwise: Node) -> Node:
        test = truth.test
        if fakes.value_of(test).dim():
            test = self._add(aten.view.default, test, [])
        return self._add(WHERE, test, *((then, otherwise) if truth.value else (otherwise, then)))

    def _handovers(self, call: Node, joint: Node, truth: Truth) -> list[_Pair]:
        """Each old node, with the one that its users get."""
        if not self._editor.goal.keeps_gradients:
            return [(call, joint)]
        if isinstance(fakes.value_of(call), torch.Tensor):
            return [(call, self._masked(joint, truth))]
        items = [(user, self._add(operator.getitem, joint, user.args[1])) for user in call.users]
        return [(old, self._masked(new, truth)) for old, new in items]

    def _masked(self, node: Node, truth: Truth) -> Node:
        """The arm not taken may send back NaN, which the masks on its operands used to stop."""
        if not fakes.is_differentiable(node):
            return node
        return self._select(truth, node, self._add(aten.detach.default, node))


def _sorted(node: Node) -> list[tuple[str, Any]]:
    return sorted(arguments_of(node).items())


def _operands(first: Node, second: Node) -> list[_Pair]:
    found: tuple[list[Node], list[Node]] = [], []
    for node, operands in zip((first, second), found, strict=True):
        map_arg([value for _, value in _sorted(node)], operands.append)
    return list(zip(*found, strict=True))
