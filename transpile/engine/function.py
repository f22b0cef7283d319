"""Rewrites one outermost function, a layer at a time, until no rule applies.

Each round repairs the innermost sites and parses the result. The next round sees those repairs as
ordinary code, which is how rules compose without knowing of each other.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import libcst as cst

from transpile.analysis.syntax import Function, walk, walk_frame
from transpile.engine import origins, runtime_import
from transpile.engine.layout import layout_edits
from transpile.engine.splice import edit_for
from transpile.engine.survey import Match, Survey
from transpile.engine.text import FILENAME, Edit, Located, Text, first_line, last_line, parse
from transpile.findings import Finding
from transpile.rule import Code, Fix

MAX_ROUNDS = 32
"""How deep repairs may nest. Each `elif` and each early return is a level."""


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
) -> Outcome:
    matches = survey.matches(function, name, owner, text)
    failure = None
    if any(match.refusal is None for match in matches):
        try:
            _check_depth(matches)
            return _Rewrite(function, name, owner, text, survey).run(line_length)
        except (origins.Diverged, SyntaxError, cst.ParserSyntaxError, cst.CSTValidationError):
            failure = "the function is laid out in a way that a rewrite would not preserve"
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
        self, function: Function, name: str, owner: ast.ClassDef | None, file: Text, survey: Survey
    ) -> None:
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

    def run(self, line_length: int | None) -> Outcome:
        findings = []
        for _ in range(MAX_ROUNDS + 1):
            matches = self._survey.matches(self._function, self._name, self._owner, self._text)
            steps = list(self._steps([match for match in matches if match.refusal is None]))
            if not steps:
                break
            findings += [self._repaired(step) for step in steps if step.reported]
            self._load(self._text.edited([self._apply(step) for step in steps]))
        else:
            raise RecursionError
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
            # A trial fix shows how far the site reaches, without using up any fresh name.
            trial = replace(match, site=replace(match.site, _names_in_use=set()))
            if self._text.end(self._step(trial).replaced[-1]) <= next_start:
                yield match
            next_start = self._text.start(match.site.node)

    def _order(self, match: Match) -> tuple[int, int]:
        return -self._text.start(match.site.node), self._text.end(match.site.node)

    def _step(self, match: Match) -> _Step:
        rule, node = match.rule, match.site.node
        replacement = rule.plain_replacement if self._survey.plain else None
        fix = (replacement or rule.replacement)(match.site)
        replaced: list[Located] = [node]
        if fix.through and isinstance(node, ast.stmt):
            following = match.site._facts.scope.statements_after(node)
            replaced += following[: following.index(fix.through) + 1]
        return _Step(match, fix, replaced)

    def _explicit_supers(self, step: _Step) -> Iterator[_Step]:
        """`super()` finds its arguments in its own frame, so spell them out before it moves."""
        scope = step.match.site._facts.scope
        if self._survey.plain or not scope.class_facts.nodes or not scope.parameters:
            return
        code = Code("super(__class__, {instance})", instance=scope.parameters[0])
        for node in walk_frame(step.replaced):
            if isinstance(node, ast.Call) and scope.resolve(node.func) == "super" and not node.args:
                yield _Step(step.match, Fix(code), [node], reported=False)

    def _repaired(self, step: _Step) -> Finding:
        caveats = "; ".join(step.fix.caveats)
        message = step.match.rule.message + (f" ({caveats})" if caveats else "")
        return _finding(step.match, self._twins[step.replaced[0]], self._file, message, fixed=True)

    def _apply(self, step: _Step) -> Edit:
        scope, first = step.match.site._facts.scope, step.replaced[0]
        position = self._twins[step.fix.line_of or first]
        new: list[Any] = origins.instantiate(step.fix.code, self._twins, position)
        if isinstance(first, ast.expr):
            new = [new[0].value]
            if step.reported:
                origins.mark_as_written(self._twins[scope.statement_of(first)])
        old = [self._twins[node] for node in step.replaced]
        origins.replace(self._twins[scope.parents[first]], old, new)
        return edit_for(step.fix.code, step.replaced, self._text, self._indent_unit)
