"""Node metadata: what the runtime's nodes stand for. A select is a `torch.where` between arms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from transpile.runtime._private import nodes


def is_select(node: Node) -> bool:
    return "selects between arms" in node.meta


def mark_as_select(node: Node) -> None:
    node.meta["selects between arms"] = True


def original_of(node: Node) -> Node | None:
    """What the program had, if the runtime has put this copy in its place."""
    return node.meta["copy of"](node) if "copy of" in node.meta else None


def mark_as_copy(node: Node, position: int = 0) -> Node:
    """Of its argument at `position`, whichever node that comes to be."""
    node.meta["copy of"] = lambda copy: copy.args[position]
    return node


def mark_as_recomputed(node: Node, original: Node) -> Node:
    node.meta["copy of"] = lambda _: original
    node.meta.pop("in arms", None)
    return node


def is_item(node: Node) -> bool:
    """Whether this `index_select` of one item stands for a view."""
    return "picks an item" in node.meta


def mark_as_item(node: Node) -> None:
    node.meta["picks an item"] = True


def reading_of(node: Node) -> Callable[[Any], Any] | None:
    """For a result that copies a 0-d tensor: what makes Python's value of its number."""
    return node.meta.get("read on the host")


def mark_as_read(node: Node, convert: Callable[[Any], Any] = lambda number: number) -> Node:
    node.meta["read on the host"] = convert
    return node


def condition_of_write(node: Node) -> Node | None:
    """For a write that the runtime makes on every call: when the program would have made it."""
    return node.meta.get("written if")


def mark_as_written_if(node: Node, condition: Node) -> None:
    node.meta["written if"] = condition


def gets_no_gradient(node: Node) -> bool:
    """Whether it requires gradients, and nothing that can be differentiated comes from it."""
    return "gets no gradient" in node.meta


def mark_as_getting_no_gradient(node: Node) -> None:
    node.meta["gets no gradient"] = True


def repeats_assertion(node: Node) -> bool:
    """Whether this lookup is only there to fail in ONNX, where an assertion would have."""
    return nodes.is_annotated(node, "repeats an assertion")


def mark_as_repeating_assertion(node: Node) -> Node:
    nodes.annotate(node, "repeats an assertion")
    return node


def arms_of(node: Node) -> tuple[str, ...]:
    """The names of the nodes that begin the arms around it which will get a conditional."""
    return node.meta.get("in arms", ())  # type: ignore[no-any-return]


def mark_as_part_of(node: Node, start: Node) -> None:
    node.meta["in arms"] = (*arms_of(node), start.name)


def copy_arms(source: Node, node: Node) -> None:
    node.meta["in arms"] = arms_of(source)
