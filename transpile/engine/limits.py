"""The limits on what is rewritten. docs/files.md states them."""

from __future__ import annotations

import ast

from transpile.analysis.python.syntax import Function
from transpile.engine.nodes import Nodes
from transpile.findings import RewriteError

MOST_CHARACTERS = 5_000_000
"""A syntax tree takes about a hundred times the memory of its text."""
MOST_LEVELS = 150
"""The analysis and libcst recurse, with up to five of Python's thousand frames for a level."""
MOST_LOOPS = 10
"""The analysis goes through each loop at least twice, so its time doubles with each."""
_LOOPS = ast.For, ast.AsyncFor, ast.While


class PastLimit(RewriteError):
    """Nothing is known to be wrong with the source, but this process cannot take it on."""


def check_size(source: str) -> None:
    if len(source) > MOST_CHARACTERS:
        size = f"{len(source):,} characters, and the limit is {MOST_CHARACTERS:,}"
        raise PastLimit(f"the source is too large: it has {size}; split it, or `exclude` it")


def check_nesting(function: Function, name: str, nodes: Nodes, depth: int) -> None:
    if depth > MOST_LEVELS:
        excess = f"{depth} levels of syntax, and the limit is {MOST_LEVELS}"
    elif (loops := _loop_depth(nodes)) > MOST_LOOPS:
        excess = f"{loops} loops in one another, and the limit is {MOST_LOOPS}"
    else:
        return
    cause = f"`{name}` is nested too deeply: it has {excess}; split it, or list it under `keep`"
    raise PastLimit(cause, function.lineno, function.col_offset + 1)


def too_deep(line: int = 1) -> PastLimit:
    """For when the parser's stack or Python's ran out first."""
    return PastLimit("the code is nested too deeply; split it, or `exclude` the file", line)


def _loop_depth(nodes: Nodes) -> int:
    deepest = 0
    open_until: list[int] = []
    for start, end in sorted((n.lineno, n.end_lineno) for kind in _LOOPS for n in nodes[kind]):
        open_until = [*(line for line in open_until if line >= start), end]
        deepest = max(deepest, len(open_until))
    return deepest
