"""Finds the functions in which no repair could reach a graph.

Dynamo cannot resume inside a `for` or `while` loop. At a break there it skips the frame, so
such a break that remains makes the other edits of its loop pointless. Code outside the loop is
another matter: the loop may never run, or a break that source does not show may come between.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from transpile.analysis.python.syntax import (
    Comprehension,
    Function,
    Jump,
    Loop,
    end_of,
    parents_in,
    start_of,
    statements_in,
    walk,
    walk_frame,
)
from transpile.analysis.python.text import Text
from transpile.findings import Finding
from transpile.rule import BreakKind, Reason, Rule

SKIPPED_FRAME = Reason(
    "another graph break remains in this loop, so Dynamo skips the whole frame",
    "repair that break first, or move it out of the loop",
)
# `fullgraph=True` captures these itself, and then still needs the repairs of other rules.
_CAPTURED = BreakKind.SCALAR, BreakKind.SIZE
_FRAMES = Function | ast.Lambda | ast.ClassDef
_Exit = Jump | ast.Return


@dataclass(frozen=True)
class _Place:
    rule: Rule
    line: int
    node: ast.AST
    conditions: frozenset[tuple[ast.AST, str]]
    """The parts around it that may not run, each as a node and the name of its field."""

    @property
    def is_in_loop(self) -> bool:
        return any(isinstance(node, Loop) and field == "body" for node, field in self.conditions)


def is_in_skipped_frame(
    function: Function, findings: Sequence[Finding], text: Text, rules: Sequence[Rule]
) -> bool:
    """Whether each iteration that meets a repair also meets a break that remains."""
    by_name = {rule.name: rule for rule in rules}
    if any(finding.fixed and by_name[finding.rule].cost for finding in findings):
        return False  # Whoever turns such a rule on wants to see it applied.
    refused = (f for f in findings if not (f.fixed or f.is_skipped))
    remaining = [finding for finding in refused if by_name[finding.rule].always_breaks]
    if not remaining or not any(isinstance(n, Loop) for n in statements_in(function.body)):
        return False
    places = _Places(function, text, by_name)
    breaks = list(filter(None, map(_break_in_loop, filter(None, map(places.of, remaining)))))
    jumps = [node for node in walk_frame(function.body) if isinstance(node, _Exit)]
    breaks = [each for each in breaks if not any(_lets_resume(jump, each) for jump in jumps)]
    exits = [start_of(jump)[0] for jump in jumps]
    return all(
        repair and any(_makes_pointless(each, repair, exits) for each in breaks)
        for repair in (places.of(finding) for finding in findings if finding.fixed)
    )


def _lets_resume(jump: ast.AST, left: _Place) -> bool:
    """Dynamo's search for the loop ends at a `return`, and Python may copy one to a `break`."""
    end = max(end_of(node)[0] for node, _ in left.conditions if isinstance(node, Loop))
    return not isinstance(jump, ast.Continue) and left.line <= start_of(jump)[0] <= end


def _makes_pointless(left: _Place, repair: _Place, exits: list[int]) -> bool:
    return (
        left.conditions <= repair.conditions
        and (left.rule.breaks not in _CAPTURED or repair.rule.breaks in _CAPTURED)
        and not any(repair.line <= line < left.line for line in exits)
    )


def _break_in_loop(site: _Place) -> _Place | None:
    """Where the site breaks, if that is in a loop and depends on no setting."""
    inside = replace(site, conditions=site.conditions | {(site.node, "body")})
    match site.node:
        case ast.While(test, body) if not any(isinstance(n, _Exit) for n in walk(body)):
            # The first test is outside the loop, and the next comes at the end of an iteration.
            place = site if site.is_in_loop else replace(inside, line=end_of(site.node)[0] + 1)
            return place if _asks_every_time(test) else None
        case ast.For(body=body) | ast.While(body=body):
            # The site does not say which of several exits tests a tensor.
            match [part for part in body if any(isinstance(n, _Exit) for n in walk(part))]:
                case [ast.If(test, [*_, ast.Continue()], []) as only]:
                    return replace(inside, line=only.lineno) if _asks_every_time(test) else None
            return None
        case ast.If(test) if not _asks_every_time(test):
            return None
    return site if site.is_in_loop else None


def _asks_every_time(test: ast.expr) -> bool:
    """A setting may settle an `and`, and a flag may be a Python `bool` outside training."""
    while isinstance(test, ast.UnaryOp):
        test = test.operand
    is_comparison = isinstance(test, ast.Compare) and len(test.ops) == 1
    return is_comparison or isinstance(test, ast.Call | ast.Subscript)


class _Places:
    def __init__(self, function: Function, text: Text, rules: Mapping[str, Rule]) -> None:
        self._function, self._text, self._rules = function, text, rules
        nodes = list(walk(function))
        self._parents = parents_in(nodes)
        self._by_line: dict[int, list[ast.AST]] = {}
        for node in nodes:
            self._by_line.setdefault(start_of(node)[0], []).append(node)

    def of(self, finding: Finding) -> _Place | None:
        """None in a nested function, which Dynamo compiles by itself."""
        found = [
            node
            for node in self._by_line.get(finding.line, ())
            if self._text.column(*start_of(node)) + 1 == finding.column
        ]
        # The innermost has the most conditions.
        parts = list(self._parts_around(found[-1])) if found else []
        if sum(isinstance(outer, _FRAMES) for outer, _ in parts) != 1:
            return None
        conditions = frozenset(part for part in parts if _may_not_run(*part))
        return _Place(self._rules[finding.rule], finding.line, found[-1], conditions)

    def _parts_around(self, node: ast.AST) -> Iterator[tuple[ast.AST, str]]:
        while node is not self._function:
            outer = self._parents[node]
            for field, value in ast.iter_fields(outer):
                if value is node or (isinstance(value, list) and node in value):
                    is_first = isinstance(outer, ast.BoolOp) and node is outer.values[0]
                    yield outer, "test" if is_first else field
            node = outer


def _may_not_run(outer: ast.AST, field: str) -> bool:
    if isinstance(outer, ast.If | ast.IfExp | ast.BoolOp | ast.Assert | Loop):
        return field not in ("iter", "test")
    is_choice = isinstance(outer, ast.ExceptHandler | ast.match_case | Comprehension)
    return is_choice or field in ("comparators", "orelse")
