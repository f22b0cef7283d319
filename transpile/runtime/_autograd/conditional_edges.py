"""Node metadata for arms that run on no rows when they are not taken.

Such an arm sends zeros to its inputs where eager mode sends nothing. No gate is in front of it,
since that would copy its weights, so the wrapper around the graph is told when an edge counts.
"""

from __future__ import annotations

from torch.fx import Node


def conditions_of(node: Node) -> dict[int, Node]:
    """By the position of an argument: the flag without which it gets no gradient from `node`."""
    return node.meta.get("edges if", {})  # type: ignore[no-any-return]


def mark_select(select: Node, taken: tuple[Node, Node]) -> None:
    select.meta["edges if"] = dict(enumerate(taken, start=1))


def condition_of_write(node: Node) -> Node | None:
    """For a write of rows: the flag without which there are none."""
    return node.meta.get("writes rows if")


def mark_write(node: Node, taken: Node) -> None:
    node.meta.setdefault("writes rows if", taken)


def is_on_rows(node: Node) -> bool:
    """Whether it gives its inputs exact zeros when its arm is not taken."""
    return "on rows" in node.meta


def mark_as_on_rows(node: Node) -> None:
    node.meta["on rows"] = True
