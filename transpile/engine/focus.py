"""Narrows a rewrite to some of a function's sites. All lines are those of the original source."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from transpile.analysis.annotations import Kind
from transpile.analysis.constructs import scalar_reads
from transpile.analysis.constructs.expert_iterations import hits_of
from transpile.analysis.constructs.experts import expert_loops
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.local_calls import helper_run_by
from transpile.analysis.python.source_lines import deciding_parts, failing_arm, whole_statements
from transpile.analysis.python.syntax import (
    Function,
    always_leaves,
    contains_return,
    is_negation,
    start_of,
    walk,
)
from transpile.analysis.python.text import first_line, last_line
from transpile.engine.matcher import Match
from transpile.engine.registry import rule_named
from transpile.findings import Finding
from transpile.rule import Rule

OUT_OF_FOCUS = "the site was not asked for"
"""The refusal of the other sites, which no finding shows."""


@dataclass(frozen=True)
class Focus:
    left: frozenset[int] = frozenset()
    """Lines whose sites stay as they are."""
    broken: frozenset[int] | None = None
    """If given, only the sites of these lines are repaired, with those that they need."""
    refused: frozenset[tuple[int, str]] = frozenset()
    """The line and rule of each site that is known to stay, and so needs no other."""
    repaired: frozenset[int] = frozenset()
    """The lines that are known to be repaired, in any function of the module."""


def findings_at(function: Function, line: int, findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Those that answer for a break at `line` of `function`."""
    lines, sites, loops = whole_statements(function, [line]), set(), set()
    for parent in walk(function, stop=ast.expr):
        for node in ast.iter_child_nodes(parent):
            if not isinstance(node, ast.If | ast.For | ast.While):
                continue
            if any(start_of(part)[0] in lines for part in deciding_parts(node, parent)):
                sites.add((node.lineno, node.col_offset + 1))
            if isinstance(node, ast.For) and node.lineno <= line <= last_line(node):
                loops.add(node.lineno)
    return tuple(
        finding
        for finding in findings
        if finding.line in lines
        or (finding.line, finding.column) in sites
        or (finding.line in loops and _covers_its_body(rule_named(finding.rule)))
    )


def _covers_its_body(rule: Rule) -> bool:
    return rule.only_explains and bool(rule.outer_first)


class Sieve:
    """A focus, through the rounds of one rewrite."""

    def __init__(self, focus: Focus, is_desugared: Callable[[ast.AST], bool]) -> None:
        self._focus, self._is_desugared = focus, is_desugared
        self._needed: set[int] = set()
        """The lines of the sites that are being repaired, and of what those need."""
        self._twins: Mapping[ast.AST, Any] = {}

    def sift(self, matches: list[Match], twins: Mapping[ast.AST, Any]) -> list[Match]:
        """`matches`, with those out of focus refused. `twins` gives their original positions."""
        if self._focus == Focus():
            return matches
        self._twins = twins
        chosen = [match for match in matches if self._focus.left.isdisjoint(self._place(match))]
        if self._focus.broken is not None:
            chosen = self._wanted(chosen, self._focus.broken)
        nodes = {match.site.node for match in chosen}
        return [m if m.site.node in nodes else replace(m, refusal=OUT_OF_FOCUS) for m in matches]

    def _wanted(self, matches: list[Match], broken: frozenset[int]) -> list[Match]:
        while True:
            count, wanted = len(self._needed), [m for m in matches if self._is_wanted(m, broken)]
            for match in wanted:
                twin = self._twins[match.site.node]
                if (twin.lineno, match.rule.name) not in self._focus.refused:
                    self._needed |= self._place(match) | self._lines(walk(_needs(match)))
                    self._needed |= self._lines(_feeders(match, with_values=False))
            if count == len(self._needed):
                return wanted

    def _is_wanted(self, match: Match, broken: frozenset[int]) -> bool:
        place = self._place(match) | self._lines(walk(_expert_loop(match)))
        if place & (broken | self._needed) or self._is_desugared(self._twins[match.site.node]):
            return True
        # Once a number stays in the graph, a Python test of it would break instead.
        feeders = list(_feeders(match, with_values=True))
        calls = (node for node in feeders if isinstance(node, ast.Call | ast.Attribute))
        helpers = filter(None, (helper_run_by(match.site.facts.scope, call) for call in calls))
        spans = (
            range(first_line(h.function), last_line(h.function) + 1) for h in helpers if not h.outer
        )
        return bool(self._lines(feeders) & self._needed) or any(
            map(self._focus.repaired.intersection, spans)
        )

    def _place(self, match: Match) -> set[int]:
        node = match.site.node
        return self._lines(deciding_parts(node, match.site.facts.scope.parents[node]))

    def _lines(self, nodes: Iterable[ast.AST]) -> set[int]:
        return {self._twins[node].lineno for node in nodes if isinstance(node, ast.stmt | ast.expr)}


def _needs(match: Match) -> list[ast.AST]:
    """The code that the repair moves into arms, where a break of its own would undo it."""
    node, scope = match.site.node, match.site.facts.scope
    if not isinstance(node, ast.If):
        return [node] if isinstance(node, ast.For | ast.While) else _expert_loop(match)
    if failing := failing_arm(node, scope.parents[node]):
        return [*failing]
    needs: list[ast.AST] = [node]
    for around in (node, *scope.ancestors(node)) if contains_return(node) else ():
        if isinstance(around, ast.stmt):
            if always_leaves([around]):
                break
            needs += (rest := scope.statements_after(around))
            if always_leaves(rest):
                break
    return needs


def _expert_loop(match: Match) -> list[ast.AST]:
    """The parts of the expert loop that the site belongs to. They are repaired all or none."""
    facts = match.site.facts
    for loop in expert_loops(facts) if match.rule.outer_first else ():
        hits = hits_of(loop, facts.scope)
        parts: list[ast.AST] = [loop.node, *([hits.node] if hits else [])]
        if match.site.node in walk(parts):
            return parts
    return []


def _feeders(match: Match, with_values: bool) -> Iterator[ast.expr]:
    """What makes the Python values that the site tests or converts depend on tensors.

    `with_values` adds all that its numbers were assigned, perhaps by the arms of a `where`.
    """
    facts, node = match.site.facts, match.site.node
    for part in deciding_parts(node, facts.scope.parents[node]):
        value = getattr(part, "test", part if part is node else None)
        if isinstance(value, ast.expr):
            yield from _feeders_of(facts, value, with_values)


def _feeders_of(facts: FunctionFacts, value: ast.expr, with_values: bool) -> Iterator[ast.expr]:
    def operands(expr: ast.expr) -> list[ast.expr]:
        if isinstance(expr, ast.UnaryOp) and is_negation(expr):
            return [expr.operand]
        return expr.values if isinstance(expr, ast.BoolOp) else []

    for part in facts.provenance.sources(value, operands):
        if operands(part) or facts.scope.runtime_function(part) in ("both", "either", "negate"):
            yield part
        elif facts.kinds.of(part) is Kind.SCALAR:
            yield from scalar_reads.sources_of(facts, part)
            for name in (n for n in walk(part) if with_values and isinstance(n, ast.Name)):
                yield from (
                    facts.provenance.sources(name) if facts.kinds.of(name) is Kind.SCALAR else ()
                )
