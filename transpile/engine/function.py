"""Rewrites one outermost function, or says why it is not repaired."""

from __future__ import annotations

import ast
from collections import Counter
from dataclasses import replace

from transpile.analysis.python.syntax import Function, contains_return, walk
from transpile.analysis.python.text import Text
from transpile.engine.desugarings import Place, Unfinished
from transpile.engine.focus import OUT_OF_FOCUS, Focus, Sieve
from transpile.engine.matcher import Match, Matcher
from transpile.engine.rounds import LAYOUT, LAYOUT_ERRORS, MAX_ROUNDS, Outcome, Rewrite
from transpile.findings import Finding


def rewrite_function(
    function: Function,
    name: str,
    owner: ast.ClassDef | None,
    text: Text,
    matcher: Matcher,
    line_length: int | None,
    focus: Focus,
) -> Outcome:
    """Where only the sites that broke are wanted, a refused one must not bring others with it."""
    refusals: dict[tuple[int, int, str], Finding] = {}
    while True:
        outcome = _attempt(function, name, owner, text, matcher, line_length, focus)
        outcome.findings = [f for f in outcome.findings if f.message != OUT_OF_FOCUS]
        if focus.broken is None:
            return outcome
        # The first reason is the true one. A later one may blame an inner site that was left.
        outcome.findings = [
            f if f.fixed else refusals.setdefault((f.line, f.column, f.rule), f)
            for f in outcome.findings
        ]
        refused = frozenset((line, rule) for line, _, rule in refusals)
        if refused == focus.refused:
            return outcome
        focus = replace(focus, refused=refused)


def _attempt(
    function: Function,
    name: str,
    owner: ast.ClassDef | None,
    text: Text,
    matcher: Matcher,
    line_length: int | None,
    focus: Focus,
) -> Outcome:
    matches = found = matcher.matches(function, name, owner, text)
    if matches and focus != Focus():
        matches = Sieve(focus, lambda _: False).sift(matches, {n: n for n in walk(function)})
    failure = ""
    if any(m.refusal is None for m in matches) or any(
        match.refusal is None for match in matcher.last_resorts(text)
    ):
        try:
            _check_depth(matches)
            declined: dict[Place, str] = {}
            while True:
                try:
                    rewrite = Rewrite(function, name, owner, text, matcher, declined, focus)
                    # A rewrite uses up the fresh names of its matches.
                    return rewrite.run(None if declined else found, line_length)
                except Unfinished as error:
                    declined.update(error.reasons)
        except LAYOUT_ERRORS:
            failure = LAYOUT
        except RecursionError:
            failure = "the function is nested too deeply to rewrite"
    return Outcome([m.finding(m.site.node, text, m.refusal or failure, False) for m in matches])


def _check_depth(matches: list[Match]) -> None:
    """Spares the rounds where it is plain that they would run out."""
    repairable = {match.site.node for match in matches if match.refusal is None}
    # Each early return takes the rest of its block for an arm.
    exits = [m for m in matches if isinstance(m.site.node, ast.If) and contains_return(m.site.node)]
    counts = Counter(match.site.facts.scope.parents[match.site.node] for match in exits)
    for match in exits:
        parent = match.site.facts.scope.parents[match.site.node]
        if match.refusal is None and counts[parent] > MAX_ROUNDS:
            raise RecursionError
    for match in matches:
        around = match.site.facts.scope.ancestors(match.site.node)
        if len(repairable.intersection(around)) >= MAX_ROUNDS:
            raise RecursionError
