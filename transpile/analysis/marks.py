"""What a run showed about a node. A mark stays on its node as the function is rewritten."""

from __future__ import annotations

import ast
import enum

_KEY = "marks_of_a_run"


class Mark(enum.Enum):
    TRACED = enum.auto()
    """A function in which the graph broke."""
    BROKE = enum.auto()
    """A statement at which it did."""
    UNREPAIRED = enum.auto()
    """A statement whose break the run could not repair, so that it bears out the heuristics."""
    DECIDED_AHEAD = enum.auto()
    """A statement whose read the run decided ahead of the graph, as no other repair served."""
    TENSOR = enum.auto()
    """An expression to take for a tensor, though the source does not show that it is one."""
    ONE_OF_SEVERAL = enum.auto()
    """Such an expression, if another may have been the tensor instead."""
    MASK = enum.auto()
    POSITION = enum.auto()
    """An index that has no dimensions."""
    MESSAGE = enum.auto()
    BUFFER = enum.auto()
    """The target of an assignment."""


def add(node: ast.AST, *marks: Mark) -> None:
    vars(node)[_KEY] = (*vars(node).get(_KEY, ()), *marks)


def has(node: ast.AST, mark: Mark) -> bool:
    return mark in node.__dict__.get(_KEY, ())


def hand_on(old: ast.AST, new: ast.AST) -> None:
    if marks := getattr(old, _KEY, ()):
        add(new, *marks)
