"""Gives the sites that the ordinary rules leave to the rules of last resort.

Such a rule passes one value through the runtime, and that serves every site later in the trace.
So of its sites, only those that no call of the runtime precedes get an edit.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from dataclasses import dataclass

from transpile.analysis import marks
from transpile.analysis.constructs.runtime_reach import out_of_reach
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.syntax import Loop, walk
from transpile.engine.matcher import READS, Match


@dataclass(frozen=True)
class Settlement:
    edits: list[Match]
    standing: list[Match]
    """The refusals that remain graph breaks."""
    lapsed: list[Match]
    """Those whose sites a last resort has repaired."""


def settle(refusals: list[Match], resorts: list[Match]) -> Settlement:
    """`refusals` are the matches of the ordinary rules, and `resorts` those of the others."""
    if not resorts:
        return Settlement([], refusals, [])
    # A statement that breaks all the same is not worth an edit.
    broken: set[ast.AST] = {match.site.statement for match in resorts if match.refusal}
    for match in refusals:
        if match.rule.only_explains and match.rule.outer_first:
            inside = set(walk(match.site.node))
            broken |= inside.intersection(m.site.statement for m in resorts if broken & inside)
    taken = {m.site.node: m for m in resorts if m.site.statement not in broken}
    left: set[ast.AST] = {match.site.node for match in resorts if match.site.node not in taken}
    lapsed = [match for match in refusals if _is_repaired(match, set(taken), left)]
    standing = [match for match in refusals if not any(match is each for each in lapsed)]
    breaks = left | {match.site.node for match in standing if match.rule.always_breaks}
    return Settlement(_first_in_their_traces(list(taken.values()), breaks), standing, lapsed)


def _is_repaired(refusal: Match, taken: set[ast.AST], left: set[ast.AST]) -> bool:
    node = refusal.site.node
    if refusal.rule.breaks not in READS:
        return False
    # The site of a loop or of an `and` stands for the reads inside it.
    parts = set(walk(node)) if isinstance(node, Loop | ast.BoolOp) else {node}
    return bool(parts & taken) and not parts & left


def _first_in_their_traces(matches: list[Match], breaks: set[ast.AST]) -> list[Match]:
    by_function: dict[FunctionFacts, dict[ast.AST, Match]] = defaultdict(dict)
    ends = {getattr(node, "test", node) for node in breaks if not isinstance(node, ast.For)}
    for match in matches:
        if part := match.rule.fix(match.site.on_trial(), plain=False).part:
            by_function[match.site.facts].setdefault(part, match)
        # A run shows that no earlier call reached this statement.
        if marks.has(match.site.statement, marks.Mark.BROKE):
            ends.add(match.site.statement)
    return [
        by_part[part]
        for facts, by_part in by_function.items()
        for part in out_of_reach(facts, by_part, ends)
    ]
