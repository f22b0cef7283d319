"""The changes that a pass makes, each checked against the pipeline's invariants."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.graph._private import fakes
from transpile.graph.editing import layouts, purity
from transpile.graph.editing.aliasing import Memory
from transpile.graph.editing.goal import Goal

aten = torch.ops.aten

_OWN_META = {"desc", "eager_input_vals", "example_value", "tensor_meta", "unbacked_bindings", "val"}


class Editor:
    """What a pass is given. A node's fake value is in `node.meta["val"]`.

    A user's pass may rely on `graph`, `fast_math`, `calls`, `add` and `replace`.
    """

    def __init__(self, module: GraphModule, goal: Goal) -> None:
        self.module, self.graph, self.goal = module, module.graph, goal
        self.fast_math = goal.fast_math
        self.mode = fakes.mode_of(self.graph)
        self.protected = set(filter(goal.protect, self.graph.nodes)) if goal.protect else set()
        self.folded: dict[str, torch.Tensor] = {}
        self._numbers = itertools.count()

    @functools.cached_property
    def memory(self) -> Memory:
        return Memory(self.graph, self.goal, self.folded)

    def forget_memory(self) -> None:
        """It is right but too cautious after edits, and wrong after those made behind our back."""
        vars(self).pop("memory", None)

    def calls(self, *targets: Any) -> Iterator[Node]:
        """The calls of these overloads, or all calls, in order. The graph may change meanwhile."""
        wanted = set(targets)
        for node in list(self.graph.nodes):
            is_wanted = node.op == "call_function" and (not wanted or node.target in wanted)
            if is_wanted and not fakes.is_erased(node):
                yield node

    def add(self, before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
        """A new call, with its metadata."""
        return self.add_like(before, before, target, args, kwargs)

    def add_like(self, like: Node, before: Node, target: Any, args: Any, kwargs: Any) -> Node:
        """`like` gives the new node its source line and its place in a joint graph."""
        value, memory = fakes.infer(self.mode, target, args, kwargs), self.memory
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta = {key: item for key, item in like.meta.items() if key not in _OWN_META}
        if like.target is target and "eager_input_vals" in like.meta:
            node.meta["eager_input_vals"] = like.meta["eager_input_vals"]
        fakes.describe(node, value)
        memory.note(node)
        return node

    def add_constant(self, before: Node, tensor: torch.Tensor) -> Node:
        names = (f"_folded{number}" for number in self._numbers)
        name, memory = next(n for n in names if not hasattr(self.module, n)), self.memory
        self.module.register_buffer(name, tensor, persistent=False)
        self.folded[name] = tensor
        with self.graph.inserting_before(before):
            node = self.graph.get_attr(name)
        node.meta = {key: item for key, item in before.meta.items() if key not in _OWN_META}
        fakes.describe(node, self.mode.from_tensor(tensor, static_shapes=True))
        memory.note(node)
        return node

    def constant(self, node: Node) -> torch.Tensor | None:
        """The tensor behind an input or an attribute, if it is the same on every call."""
        tensor: torch.Tensor | None
        if node.op == "get_attr":
            tensor = operator.attrgetter(str(node.target))(self.module)
        else:
            tensor = self.goal.held.get(node.name) if node.op == "placeholder" else None
        if tensor is None or not fakes.is_real(tensor) or self.memory.is_written(node):
            return None
        if self.goal.freeze or node.target in self.folded:
            return tensor
        is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        return tensor if is_literal else None

    def can_replace(self, old: Node, new: Node) -> bool:
        return (
            old is not new
            and old not in self.protected
            and (old.op == "get_attr" or purity.is_pure(old))
            and layouts.is_alike(fakes.value_of(old), fakes.value_of(new))
            and all(new < user for user in old.users if user is not new)
            and self.memory.can_share(old, new)
        )

    def replace(self, old: Node, new: Node) -> bool:
        """Gives `old`'s users `new`, which must have the same values, and drops what is left over.

        Declines, and returns False, if `old` is protected or impure, if dtype, shape or strides
        differ, or if anyone could tell that the two share memory.
        """
        if not (old.users and self.can_replace(old, new)):
            self.discard(new)
            return False
        self.memory.join(old, new)
        old.replace_all_uses_with(new, lambda user: user is not new)
        self.discard(old)
        return True

    def replace_or_copy(self, old: Node, new: Node) -> bool:
        """For an `old` that costs more than a copy."""
        if self.can_replace(old, new) or not isinstance(fakes.value_of(new), torch.Tensor):
            return self.replace(old, new)
        if self.memory.is_written(new):  # The copy might come after the write.
            return False
        return self.replace(old, self.add(old if new < old else new.next, aten.clone.default, new))

    def discard(self, node: Node) -> int:
        """Erases `node` if nothing needs it, and then likewise its operands. Returns how many."""
        count, stack = 0, [node]
        while stack:
            node = stack.pop()
            is_needed = node.users or node in self.protected or fakes.is_erased(node)
            if not is_needed and purity.is_removable(node):
                stack += node.all_input_nodes
                self.graph.erase_node(node)
                count += 1
        return count

    def erase_check(self, node: Node) -> bool:
        """For an assertion that cannot fail."""
        if node in self.protected or node.users:
            return False
        operands = node.all_input_nodes
        self.graph.erase_node(node)
        for operand in operands:
            self.discard(operand)
        return True


GraphEditor = Editor
