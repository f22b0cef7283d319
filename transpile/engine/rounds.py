"""Repairs the sites of one outermost function, a layer at a time, until no rule applies.

Each round repairs the innermost sites and parses the result. The next round sees those repairs as
ordinary code, which is how rules compose without knowing of each other.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile, zip_longest
from typing import Any, cast

from transpile.analysis import marks
from transpile.analysis.evidence import Measured
from transpile.analysis.python.syntax import Function, start_of, statements_in, walk, walk_frame
from transpile.analysis.python.text import (
    FILENAME,
    Edit,
    Located,
    Text,
    first_line,
    last_line,
    parse,
)
from transpile.engine import runtime_import, source_positions
from transpile.engine.desugarings import (
    Ledger,
    Place,
    Unfinished,
    moved,
    stands_alone,
)
from transpile.engine.focus import Focus, Sieve
from transpile.engine.last_resorts import settle
from transpile.engine.layout import fits, layout_edits
from transpile.engine.matcher import Match, Matcher
from transpile.engine.nodes import copies
from transpile.engine.pragmas import pragma_edits
from transpile.engine.split_lines import edits_for_room
from transpile.findings import Finding
from transpile.rule import Code, Desugaring, Fix
from transpile.rule.desugaring import Change

MAX_ROUNDS = 32
"""How deep repairs may nest. Each `elif` and each early return is a level."""
LAYOUT_ERRORS = source_positions.Diverged, SyntaxError
LAYOUT = "the function is laid out in a way that a rewrite would not preserve"


@dataclass
class Outcome:
    findings: list[Finding]
    edit: Edit | None = None
    body: list[ast.stmt] = field(default_factory=list)
    """The new body, at the positions of the old one."""
    lapsed: list[Finding] = field(default_factory=list)
    """Why the ordinary rules left the sites that a last resort took."""

    def withdrawn(self, reason: str) -> Outcome:
        """Without the edit. Each repair becomes a refusal."""
        return Outcome(
            [replace(f, message=reason, fixed=False) if f.fixed else f for f in self.findings]
        )


@dataclass(frozen=True)
class _Step:
    """A fix that is ready to apply. Steps that only prepare for another report nothing."""

    match: Match
    fix: Fix
    replaced: list[Located]
    reported: bool = True


class Rewrite:
    def __init__(
        self,
        function: Function,
        name: str,
        owner: ast.ClassDef | None,
        file: Text,
        matcher: Matcher,
        declined: Mapping[Place, str],
        focus: Focus,
    ) -> None:
        """`declined` holds the sites whose desugaring could not be finished, with the reasons."""
        self._declined, self._ledger = declined, Ledger()
        self._sieve = Sieve(focus, lambda twin: self._ledger.entry_of(twin) is not None)
        self._name, self._owner, self._file, self._matcher = name, owner, file, matcher
        self._span = file.line_start(file.top_line(function)), file.line_end(last_line(function))
        indent, body_indent = file.indent(function.lineno), file.indent(function.body[0].lineno)
        self._indent_unit = body_indent.removeprefix(indent) or "    "
        self._header = "if 1:\n" if indent else ""
        # The first round works on the file's own tree and text. Later ones, on the function alone.
        self._text, self._function, self._twins = file, function, copies(function)
        self._twin: Function = self._twins[function]

    def _edit(self, edits: Sequence[Edit]) -> None:
        """Edits the text, and checks it against the twin, which has had the same changes."""
        if self._text is self._file:
            shift = len(self._header) - self._span[0]
            self._text = Text(self._header + self._file.source[slice(*self._span)])
            edits = [Edit(start + shift, end + shift, text) for start, end, text in edits]
        self._text = self._text.edited(edits)
        tree = parse(self._text.source)
        statements = getattr(tree.body[0], "body", []) if self._header else tree.body
        if len(tree.body) != 1 or len(statements) != 1:
            raise source_positions.Diverged
        self._function = cast(Function, statements[0])
        self._twins = source_positions.pair(self._function, self._twin)
        if isinstance(self._matcher.evidence, Measured):
            for node, twin in self._twins.items():
                marks.hand_on(twin, node)
        vars(self).pop("_parents", None)

    def _parent(self, node: ast.AST, match: Match) -> ast.AST:
        return match.site.facts.scope.parents.get(node) or self._parents[node]

    @cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        """For a desugaring's nodes, which no matcher has seen."""
        return {c: n for n in walk(self._function) for c in ast.iter_child_nodes(n)}

    def run(self, found: list[Match] | None, line_length: int | None) -> Outcome:
        """`found` are the sites of the function as it stands, if they are known."""
        findings: list[Finding] = []
        while True:
            matches, desugarings = self._repair(found, findings)
            if not desugarings:
                break
            found = None
            self._desugar(desugarings)
        matches.sort(key=lambda m: (self._text.end(m.site.node), -self._text.start(m.site.node)))
        self._ledger.check(self._twin, {self._twins[m.site.node]: m.refusal for m in matches})
        findings += [
            self._repaired(e.match, e.origin, e.caveats) for e in self._ledger.entries.values()
        ]
        settled = settle(matches, self._sift(self._matcher.last_resorts(self._text)))
        findings += map(self._refused, settled.standing)
        lapsed = list(map(self._refused, settled.lapsed))
        if steps := [self._step(match) for match in settled.edits]:
            findings += [self._repaired(s.match, self._twins[s.match.site.node], ()) for s in steps]
            self._edit([self._apply(step) for step in steps])
        if self._text is self._file:  # Every site was declined, or needs no edit.
            return Outcome(findings, lapsed=lapsed)
        if not self._matcher.module.has_runtime_at(self._twin.lineno):
            self._import_runtime()
        if line_length is not None:
            statements = statements_in([self._function])
            written = [
                node
                for node in statements
                if source_positions.was_written(twin := self._twins[node])
                or (not fits(node, self._text, line_length) and fits(twin, self._file, line_length))
            ]
            is_off = self._file.is_formatting_off(first_line(self._twin))
            if edits := [
                *layout_edits(written, self._text, self._indent_unit, line_length, is_off)
            ]:
                self._edit(edits)
            if edits := [*pragma_edits(self._twins, self._text, self._file)]:
                self._edit(edits)
        compile(self._text.source, FILENAME, "exec", dont_inherit=True)
        edit = Edit(*self._span, self._text.source.removeprefix(self._header))
        return Outcome(findings, edit, self._twin.body, lapsed)

    def _repair(
        self, found: list[Match] | None, findings: list[Finding]
    ) -> tuple[list[Match], list[_Step]]:
        """Runs rounds until only refusals and desugarings are left. Gives those to make next."""
        for _ in range(MAX_ROUNDS + 1):
            matches, found = self._matches(found), None
            ready = list(self._steps([match for match in matches if match.refusal is None]))
            steps = [step for step in ready if not isinstance(step.fix, Desugaring)]
            if not steps:
                alone = [
                    *takewhile(lambda step: stands_alone(step.match.site.node), reversed(ready))
                ]
                return matches, alone or ready[-1:]
            if self._make_room(steps):
                continue
            for step in (step for step in steps if step.reported):
                origin = self._twins[step.replaced[0]]
                if entry := self._ledger.entry_of(origin):
                    entry.caveats += step.fix.caveats
                else:
                    findings.append(self._repaired(step.match, origin, step.fix.caveats))
            self._edit([self._apply(step) for step in steps])
        raise RecursionError

    def _matches(self, found: list[Match] | None) -> list[Match]:
        matches = list(
            found or self._matcher.matches(self._function, self._name, self._owner, self._text)
        )
        for index, match in enumerate(matches):
            reason = self._declined.get(start_of(self._twins[match.site.node]))
            if reason and not match.refusal and isinstance(self._trial(match).fix, Desugaring):
                matches[index] = replace(match, refusal=reason)
        return self._sift(matches)

    def _sift(self, matches: list[Match]) -> list[Match]:
        return self._sieve.sift(matches, self._twins)

    def _desugar(self, steps: list[_Step]) -> None:
        """Makes the first change of every desugaring, then the second, and so on."""
        twins, old = self._twins, set(statements_in([self._twin]))
        desugarings = [cast(Desugaring, step.fix) for step in steps]
        sites = [twins[step.match.site.node] for step in steps]
        places = [self._ledger.place_of(site) for site in sites]
        written: list[set[ast.AST]] = [set() for _ in steps]
        comments = Counter(self._text.comments_in(self._function))
        try:
            for changes in zip_longest(*(desugaring.changes for desugaring in desugarings)):
                parts = self._parts(steps, changes, twins)
                if self._make_room(parts.values()):
                    parts = self._parts(steps, changes, twins)
                copied = [*(Counter(self._text.comments_in(self._function)) - comments).elements()]
                self._edit([self._apply(part, copied, written[n]) for n, part in parts.items()])
        except LAYOUT_ERRORS:
            raise Unfinished(dict.fromkeys(places, LAYOUT)) from None
        new = set(statements_in([self._twin])) - old
        for step, desugaring, site, own in zip(steps, desugarings, sites, written, strict=True):
            self._ledger.add(
                step.match, site, [twins[test] for test in desugaring.tests], own & new
            )

    def _parts(
        self, steps: list[_Step], changes: Sequence[Change | None], twins: Mapping[ast.AST, Any]
    ) -> dict[int, _Step]:
        """Each desugaring's change, by its index, for the tree as it is now."""
        current = {twin: node for node, twin in self._twins.items()}
        nodes = {node: current.get(twin) for node, twin in twins.items()}
        parts = {}
        for index, (step, change) in enumerate(zip(steps, changes, strict=True)):
            if change:
                fix = moved(change[1], nodes)
                replaced = self._reach(nodes[change[0]], fix, step.match)
                parts[index] = _Step(step.match, fix, replaced, reported=False)
        return parts

    def _make_room(self, steps: Iterable[_Step]) -> bool:
        """Splits the lines that these steps cannot share. They are then out of date."""
        edits: set[Edit] = set()
        for step in steps:
            parent_of = partial(self._parent, match=step.match)
            code, unit = step.fix.code, self._indent_unit
            edits.update(edits_for_room(code, step.replaced, self._text, parent_of, unit))
        if edits:
            self._edit([*edits])
        return bool(edits)

    def _import_runtime(self) -> None:
        name = self._matcher.module.runtime_name
        if runtime_import.is_used(name, self._text.source):
            edit = runtime_import.add_import(self._function.body, self._twin.body, self._text, name)
            self._edit([edit])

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
        return self._step(replace(match, site=match.site.on_trial()))

    def _step(self, match: Match) -> _Step:
        fix = match.rule.fix(match.site, self._matcher.plain)
        return _Step(match, fix, self._reach(match.site.node, fix, match))

    def _reach(self, node: Any, fix: Fix, match: Match) -> list[Located]:
        if not (fix.through and isinstance(node, ast.stmt)):
            return [fix.part or node]
        fields = (value for _, value in ast.iter_fields(self._parent(node, match)))
        block = next(value for value in fields if isinstance(value, list) and node in value)
        return block[block.index(node) : block.index(fix.through) + 1]

    def _explicit_supers(self, step: _Step) -> Iterator[_Step]:
        """`super()` finds its arguments in its own frame, so spell them out before it moves."""
        scope = step.match.site.facts.scope
        if self._matcher.plain or not scope.class_facts.nodes or not scope.parameters:
            return
        code = Code("super(__class__, {instance})", instance=scope.parameters[0])
        for node in walk_frame(step.replaced):
            if isinstance(node, ast.Call) and scope.resolve(node.func) == "super" and not node.args:
                yield _Step(step.match, Fix(code), [node], reported=False)

    def _refused(self, match: Match) -> Finding:
        return match.finding(self._twins[match.site.node], self._file, match.refusal or "", False)

    def _repaired(self, match: Match, origin: Located, caveats: Sequence[str]) -> Finding:
        notes = "; ".join(dict.fromkeys(caveats))
        message = match.rule.message + (f" ({notes})" if notes else "")
        return match.finding(origin, self._file, message, fixed=True)

    def _apply(
        self, step: _Step, copied: Sequence[str] = (), written: set[ast.AST] | None = None
    ) -> Edit:
        """Changes the twin, and adds the statements that it gains to `written`."""
        from transpile.engine.splice import edit_for, without_parentheses  # libcst is slow to load

        scope, first = step.match.site.facts.scope, step.replaced[0]
        position = self._twins[step.fix.line_of or first]
        new: list[Any] = source_positions.instantiate(step.fix.code, self._twins, position)
        if step.fix.line_of:
            source_positions.note_site(new, self._twins[first])
        if isinstance(first, ast.expr):
            new = [new[0].value]
            marks.hand_on(self._twins[first], new[0])
            if isinstance(getattr(first, "ctx", None), ast.Store):
                new[0].ctx = ast.Store()
            if step.reported:
                source_positions.mark_as_written(self._twins[scope.statement_of(first)])
        old = [self._twins[node] for node in step.replaced]
        parent = self._parent(first, step.match)
        source_positions.replace(self._twins[parent], old, new)
        if written is not None:
            written.update(statements_in(new if isinstance(first, ast.stmt) else ()))
        is_test = first is getattr(parent, "test", None) and not step.reported
        is_value = isinstance(parent, ast.Return | ast.Assign) and first is parent.value
        is_whole = is_test or (is_value and first.lineno == first.end_lineno)
        edit = edit_for(
            step.fix.code, step.replaced, self._text, self._indent_unit, is_whole, copied
        )
        is_subject = step.fix.part is not None and isinstance(parent, ast.Attribute)
        return without_parentheses(edit, self._text) if is_subject else edit
