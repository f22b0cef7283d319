"""Rewrites one outermost function, a layer at a time, until no rule applies.

Each round repairs the innermost sites and parses the result. The next round sees those repairs as
ordinary code, which is how rules compose without knowing of each other.
"""

from __future__ import annotations

import ast
import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import libcst as cst

from transpile.analysis import marks
from transpile.analysis.syntax import Function, start_of, walk, walk_frame
from transpile.engine import origins, runtime_import
from transpile.engine.focus import OUT_OF_FOCUS, Focus, Sieve
from transpile.engine.layout import layout_edits
from transpile.engine.lowerings import Ledger, Place, Unfinished, moved, statements_in
from transpile.engine.splice import edit_for
from transpile.engine.survey import Match, Survey
from transpile.engine.text import FILENAME, Edit, Located, Text, first_line, last_line, parse
from transpile.findings import Finding
from transpile.lowering import Lowering
from transpile.rule import Code, Fix

MAX_ROUNDS = 32
"""How deep repairs may nest. Each `elif` and each early return is a level."""
_LAYOUT_ERRORS = origins.Diverged, SyntaxError, cst.ParserSyntaxError, cst.CSTValidationError
_LAYOUT = "the function is laid out in a way that a rewrite would not preserve"


@dataclass
class Outcome:
    findings: list[Finding]
    edit: Edit | None = None
    body: list[ast.stmt] = field(default_factory=list)
    """The new body, at the positions of the old one."""


@dataclass(frozen=True)
class _Step:
    """A fix that is ready to apply. Steps that only prepare for another report nothing."""

    match: Match
    fix: Fix
    replaced: list[Located]
    reported: bool = True


def rewrite_function(
    function: Function,
    name: str,
    owner: ast.ClassDef | None,
    text: Text,
    survey: Survey,
    line_length: int | None,
    focus: Focus,
) -> Outcome:
    """Where only the sites that broke are wanted, one that stays must not bring others with it."""
    refusals: dict[tuple[int, int, str], Finding] = {}
    while True:
        outcome = _attempt(function, name, owner, text, survey, line_length, focus)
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
    survey: Survey,
    line_length: int | None,
    focus: Focus,
) -> Outcome:
    matches = survey.matches(function, name, owner, text)
    if matches and focus != Focus():
        matches = Sieve(focus, lambda _: False).sift(matches, {n: n for n in walk(function)})
    failure = None
    if any(match.refusal is None for match in matches):
        try:
            _check_depth(matches)
            declined: dict[Place, str] = {}
            while True:
                try:
                    rewrite = _Rewrite(function, name, owner, text, survey, declined, focus)
                    return rewrite.run(line_length)
                except Unfinished as error:
                    declined[error.place] = error.reason
        except _LAYOUT_ERRORS:
            failure = _LAYOUT
        except RecursionError:
            failure = "the function is nested too deeply to rewrite"
    return Outcome([_refused(match, match.site.node, text, failure) for match in matches])


def _check_depth(matches: list[Match]) -> None:
    """Spares the rounds where it is plain that they would run out."""
    repairable = {match.site.node for match in matches if match.refusal is None}
    for match in matches:
        around = match.site._facts.scope.ancestors(match.site.node)
        if len(repairable.intersection(around)) >= MAX_ROUNDS:
            raise RecursionError


def _refused(match: Match, origin: Located, text: Text, failure: str | None = None) -> Finding:
    return _finding(match, origin, text, match.refusal or failure or "", fixed=False)


def _finding(match: Match, origin: Located, text: Text, message: str, fixed: bool) -> Finding:
    column = text.column(origin.lineno, origin.col_offset) + 1
    return Finding(origin.lineno, column, match.rule.name, message, fixed)


class _Rewrite:
    def __init__(
        self,
        function: Function,
        name: str,
        owner: ast.ClassDef | None,
        file: Text,
        survey: Survey,
        declined: Mapping[Place, str],
        focus: Focus,
    ) -> None:
        """`declined` holds the sites whose lowering could not be finished, with the reasons."""
        self._declined, self._ledger = declined, Ledger()
        self._sieve = Sieve(focus, lambda twin: self._ledger.entry_of(twin) is not None)
        self._name, self._owner, self._file, self._survey = name, owner, file, survey
        self._span = file.line_start(first_line(function)), file.line_end(last_line(function))
        indent, body_indent = file.indent(function.lineno), file.indent(function.body[0].lineno)
        self._indent_unit = body_indent.removeprefix(indent) or "    "
        self._header = f"if 1:{file.newline}" if indent else ""
        self._twin = copy.deepcopy(function)
        self._twins: dict[ast.AST, Any]
        self._load(Text(self._header + file.source[slice(*self._span)]))

    def _load(self, text: Text) -> None:
        self._text = text
        tree = parse(text.source)
        self._function = next(node for node in walk(tree) if isinstance(node, Function))
        self._twins = origins.pair(self._function, self._twin)
        for node, twin in self._twins.items():
            marks.hand_on(twin, node)
        self._parents = {c: n for n in walk(self._function) for c in ast.iter_child_nodes(n)}

    def run(self, line_length: int | None) -> Outcome:
        findings: list[Finding] = []
        while True:
            matches, lowering = self._repair(findings)
            if not lowering:
                break
            self._lower(lowering)
        matches.sort(key=lambda m: (self._text.end(m.site.node), -self._text.start(m.site.node)))
        self._ledger.check(self._twin, {self._twins[m.site.node]: m.refusal for m in matches})
        findings += [
            self._repaired(e.match, e.origin, e.caveats) for e in self._ledger.entries.values()
        ]
        findings += [_refused(m, self._twins[m.site.node], self._file) for m in matches]
        if not self._survey.module.has_runtime_at(self._twin.lineno):
            self._import_runtime()
        if line_length is not None:
            statements = (node for node in walk(self._function) if isinstance(node, ast.stmt))
            written = [node for node in statements if origins.was_written(self._twins[node])]
            edits = layout_edits(written, self._text, self._indent_unit, line_length)
            self._load(self._text.edited(edits))
        compile(self._text.source, FILENAME, "exec", dont_inherit=True)
        edit = Edit(*self._span, self._text.source.removeprefix(self._header))
        return Outcome(findings, edit, self._twin.body)

    def _repair(self, findings: list[Finding]) -> tuple[list[Match], _Step | None]:
        """Runs rounds until only refusals and lowerings are left. Gives the last of those."""
        for _ in range(MAX_ROUNDS + 1):
            matches = self._matches()
            ready = list(self._steps([match for match in matches if match.refusal is None]))
            steps = [step for step in ready if not isinstance(step.fix, Lowering)]
            if not steps:
                return matches, next(reversed(ready), None)
            for step in (step for step in steps if step.reported):
                origin = self._twins[step.replaced[0]]
                if entry := self._ledger.entry_of(origin):
                    entry.caveats += step.fix.caveats
                else:
                    findings.append(self._repaired(step.match, origin, step.fix.caveats))
            self._load(self._text.edited([self._apply(step) for step in steps]))
        raise RecursionError

    def _matches(self) -> list[Match]:
        matches = self._survey.matches(self._function, self._name, self._owner, self._text)
        for index, match in enumerate(matches):
            reason = self._declined.get(start_of(self._twins[match.site.node]))
            if reason and not match.refusal and isinstance(self._trial(match).fix, Lowering):
                matches[index] = replace(match, refusal=reason)
        return self._sieve.sift(matches, self._twins)

    def _lower(self, step: _Step) -> None:
        lowering, twins = cast(Lowering, step.fix), self._twins
        origin, old = twins[step.match.site.node], set(statements_in(self._twin))
        place = self._ledger.place_of(origin)
        comments = Counter(self._text.comments.values())
        try:
            for node, fix in lowering.changes:
                current = {twin: node for node, twin in self._twins.items()}
                nodes = {node: current.get(twin) for node, twin in twins.items()}
                fix = moved(fix, nodes)
                change = _Step(step.match, fix, self._reach(nodes[node], fix), reported=False)
                copied = Counter(self._text.comments.values()) - comments
                self._load(self._text.edited([self._apply(change, [*copied.elements()])]))
        except _LAYOUT_ERRORS:
            raise Unfinished(place, _LAYOUT) from None
        written = set(statements_in(self._twin)) - old
        self._ledger.add(step.match, origin, [twins[test] for test in lowering.tests], written)

    def _import_runtime(self) -> None:
        name = self._survey.module.runtime_name
        if runtime_import.is_used(name, self._text.source):
            edit = runtime_import.add_import(self._function.body, self._twin.body, self._text, name)
            self._load(self._text.edited([edit]))

    def _steps(self, matches: list[Match]) -> Iterator[_Step]:
        for match in reversed(list(self._innermost(matches))):
            step = self._step(match)
            yield from list(self._explicit_supers(step)) or [step]

    def _innermost(self, matches: list[Match]) -> Iterator[Match]:
        """The matches whose fixes hold no other match, from last to first."""
        next_start = len(self._text.source)
        for match in sorted(matches, key=self._order):
            if self._text.end(self._trial(match).replaced[-1]) <= next_start:
                yield match
            next_start = self._text.start(match.site.node)

    def _order(self, match: Match) -> tuple[int, int]:
        return -self._text.start(match.site.node), self._text.end(match.site.node)

    def _trial(self, match: Match) -> _Step:
        """Shows how far a fix reaches, without using up any fresh name."""
        return self._step(replace(match, site=replace(match.site, _names_in_use=set())))

    def _step(self, match: Match) -> _Step:
        rule = match.rule
        replacement = rule.plain_replacement if self._survey.plain else None
        fix = (replacement or rule.replacement)(match.site)
        return _Step(match, fix, self._reach(match.site.node, fix))

    def _reach(self, node: Any, fix: Fix) -> list[Located]:
        if not (fix.through and isinstance(node, ast.stmt)):
            return [node]
        fields = (value for _, value in ast.iter_fields(self._parents[node]))
        block = next(value for value in fields if isinstance(value, list) and node in value)
        return block[block.index(node) : block.index(fix.through) + 1]

    def _explicit_supers(self, step: _Step) -> Iterator[_Step]:
        """`super()` finds its arguments in its own frame, so spell them out before it moves."""
        scope = step.match.site._facts.scope
        if self._survey.plain or not scope.class_facts.nodes or not scope.parameters:
            return
        code = Code("super(__class__, {instance})", instance=scope.parameters[0])
        for node in walk_frame(step.replaced):
            if isinstance(node, ast.Call) and scope.resolve(node.func) == "super" and not node.args:
                yield _Step(step.match, Fix(code), [node], reported=False)

    def _repaired(self, match: Match, origin: Located, caveats: Sequence[str]) -> Finding:
        notes = "; ".join(dict.fromkeys(caveats))
        message = match.rule.message + (f" ({notes})" if notes else "")
        return _finding(match, origin, self._file, message, fixed=True)

    def _apply(self, step: _Step, copied: Sequence[str] = ()) -> Edit:
        scope, first = step.match.site._facts.scope, step.replaced[0]
        position = self._twins[step.fix.line_of or first]
        new: list[Any] = origins.instantiate(step.fix.code, self._twins, position)
        if step.fix.line_of:
            origins.note_site(new, self._twins[first])
        if isinstance(first, ast.expr):
            new = [new[0].value]
            marks.hand_on(self._twins[first], new[0])
            if isinstance(getattr(first, "ctx", None), ast.Store):
                new[0].ctx = ast.Store()
            if step.reported:
                origins.mark_as_written(self._twins[scope.statement_of(first)])
        old = [self._twins[node] for node in step.replaced]
        origins.replace(self._twins[self._parents[first]], old, new)
        parent = self._parents[first]
        is_test = first is getattr(parent, "test", None) and not step.reported
        is_value = isinstance(parent, ast.Return | ast.Assign) and first is parent.value
        is_whole = is_test or (is_value and first.lineno == first.end_lineno)
        return edit_for(
            step.fix.code, step.replaced, self._text, self._indent_unit, is_whole, copied
        )
