"""Finds the sites of a function, and asks the rules what to do about each."""

from __future__ import annotations

import ast
import fnmatch
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transpile.analysis import marks
from transpile.analysis.constructs import reads
from transpile.analysis.evidence import Evidence, Guessed
from transpile.analysis.facts import FunctionFacts, functions_in
from transpile.analysis.heuristics import never_compiled
from transpile.analysis.heuristics.never_compiled import by_name
from transpile.analysis.python.eager_only import eager_only_parts
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.source_lines import header_lines
from transpile.analysis.python.syntax import Function, Loop, walk
from transpile.analysis.python.text import Located, Text
from transpile.engine import limits
from transpile.engine.nodes import by_type
from transpile.engine.registry import load_rules
from transpile.engine.screen import screen_for
from transpile.findings import NEVER_COMPILED, Finding
from transpile.rule import BreakKind, Reason, Rule, Site

READS = BreakKind.BRANCH, BreakKind.SCALAR, BreakKind.SIZE
# These compile the source or the bytecode of a function, and cannot compile the runtime.
_OTHER_COMPILER = re.compile(r"^(?!torch\.).*(jit|vectorize|\.kernel|\.func|\.function|\.script)$")
_SUPPRESSION = re.compile(r"#\s*transpile:\s*ignore(?:\[([^\]]*)\])?")
_MAY_HIDE_CODE = ast.If, ast.IfExp, ast.JoinedStr
_IF_COMPILED = "if it is compiled, run `transpile explain --json` and then `transpile fix --from`"


@dataclass(frozen=True)
class Match:
    rule: Rule
    site: Site[Located]
    refusal: str | None

    def finding(self, origin: Located, text: Text, message: str, fixed: bool) -> Finding:
        column = text.column(origin.lineno, origin.col_offset) + 1
        return Finding(origin.lineno, column, self.rule.name, message, fixed)


class Matcher:
    def __init__(
        self,
        module: ModuleFacts,
        rules: Sequence[Rule],
        plain: bool,
        keep: Collection[str],
        evidence: Evidence,
    ) -> None:
        """`rules` has the highest priority first."""
        self.module, self.plain, self.evidence = module, plain, evidence
        self._rules, self._keep = rules, keep
        self._screen = screen_for(*(rule for rule in rules if not rule.last_resort))
        self._resorts = screen_for(*(rule for rule in rules if rule.last_resort and not plain))
        self._any_screen = screen_for(*(rule for rule in rules if not (rule.last_resort and plain)))
        repairs = (r for r in load_rules() if not (r.cost or r.only_explains or r.last_resort))
        self._ignored = [rule for rule in repairs if rule.breaks in READS and rule not in rules]
        self._facts: dict[Function, FunctionFacts] = {}
        """Those of the latest function that was matched, and of the functions in it."""
        self._lists_skipped = isinstance(evidence, Guessed) and evidence.lists_skipped
        self._has_opt_in = any(rule.cost for rule in rules)

    def looks_at(self, function: Function, name: str, owner: ast.ClassDef | None) -> bool:
        """Whether an outermost function can have sites. Raises PastLimit if it is too deep."""
        guess = self.evidence.guess
        if self._is_kept(function, name):
            return False
        if guess(never_compiled.builds_or_tests, function, owner, self.module):
            return False
        nodes, depth = by_type(function)
        if guess(self._any_screen.has_no_site, nodes, self.module, owner):
            return False
        limits.check_nesting(function, name, nodes, depth)
        return True

    def matches(
        self, function: Function, name: str, owner: ast.ClassDef | None, text: Text
    ) -> list[Match]:
        """The sites in `function` and in the functions nested in it."""
        names_in_use = set(re.findall(r"\w+", text.segment(function))) | {self.module.runtime_name}
        facts, self._facts = FunctionFacts(function, self.module, owner), {}
        return list(self._matches(facts, name, text, names_in_use))

    def last_resorts(self, text: Text) -> list[Match]:
        """The sites of such rules in the function that `matches` was last asked about."""
        return [match for facts in self._facts.values() for match in self._resorts_in(facts, text)]

    def _resorts_in(self, facts: FunctionFacts, text: Text) -> Iterator[Match]:
        scope, hidden = facts.scope, set[ast.AST]()
        if facts.guess(by_name):
            return
        screened = scope.evidence.guess(partial, self._resorts.rules_for, module=self.module)
        rules_for = screened or self._resorts.unscreened
        for node in scope.nodes:
            if node in hidden:
                continue
            if isinstance(node, _MAY_HIDE_CODE) and (parts := _hidden_by(node, scope)):
                hidden.update(walk(parts))
            elif (rules := rules_for(node)) and isinstance(node, Located):
                site = Site(node, facts, text, set(), self._branch_refusal)
                match = self._judge(site, rules, text)
                if match and not self._is_opted_out(site, text):
                    yield match

    def _is_opted_out(self, site: Site[Located], text: Text) -> bool:
        """Whoever keeps a read, or the loop around it, from another rule wants no edit there."""
        loops = [site.at(node) for node in site.ancestors() if isinstance(node, Loop)]
        for each in [site, *loops]:
            if any(rule.match(each) for rule in self._ignored if isinstance(each.node, rule.node)):
                return True
        return text.mentions_transpile and any(
            _is_suppressed(each, rule, text)
            for rule in self._rules
            if rule.breaks in READS and not rule.cost
            for each in [site, *(loop for loop in loops if isinstance(loop.node, rule.node))]
        )

    def _matches(
        self, facts: FunctionFacts, name: str, text: Text, names_in_use: set[str]
    ) -> Iterator[Match]:
        scope = facts.scope
        if self._is_kept(scope.function, name):
            return
        self._facts[scope.function] = facts
        passed_over: set[ast.AST] = set()
        past_repair: set[ast.AST] = set()  # Inside a break that remains, only an opt-in can help.
        screened = scope.evidence.guess(partial, self._screen.rules_for, module=self.module)
        rules_for = screened or self._screen.unscreened
        is_idle = not (self._lists_skipped or self._has_opt_in) and bool(facts.guess(by_name))
        for node in [] if is_idle else scope.nodes:
            if node in passed_over:
                continue
            if isinstance(node, _MAY_HIDE_CODE) and (parts := _hidden_by(node, scope)):
                passed_over.update(walk(parts))
                continue
            rules = rules_for(node)
            rules = [rule for rule in rules if rule.cost] if node in past_repair else rules
            if rules and isinstance(node, Located):
                site = Site(node, facts, text, names_in_use, self._branch_refusal)
                match = self._judge(site, rules, text)
                if match and (match.rule.cost or not _is_read_ahead(match)):
                    (past_repair if match.refusal else passed_over).update(walk(_held_back(match)))
                    yield match
        for inner_name, inner, owner in functions_in(scope.function.body, f"{name}."):
            if inner not in passed_over:
                inner_facts = FunctionFacts(inner, self.module, owner, facts)
                yield from self._matches(inner_facts, inner_name, text, names_in_use)

    def _is_kept(self, function: Function, name: str) -> bool:
        if is_listed(name, self._keep):
            return True
        decorators = (getattr(d, "func", d) for d in function.decorator_list)
        return any(_OTHER_COMPILER.search(self.module.imports.resolve(d) or "") for d in decorators)

    def _judge(self, site: Site[Located], rules: list[Rule], text: Text) -> Match | None:
        """The first rule that can repair the site or, failing that, the last one's refusal."""
        found = [Match(rule, bound, None) for rule in rules if (bound := rule.match(site))]
        if not found or site.facts.guess(never_compiled.is_excluded):
            return None
        suppressed = [each.rule for each in found if _is_suppressed(site, each.rule, text)]
        # To decline an opt-in or an explanation leaves the site to the ordinary rules.
        if any(not (rule.cost or rule.only_explains) for rule in suppressed):
            return None
        match = skipped = None
        for each in found:
            rule = each.rule
            if rule in suppressed or (rule.only_explains and match):
                continue
            if reason := _why_never_compiled(each):
                if not (skipped and rule.only_explains):
                    skipped = replace(each, refusal=reason)
                continue
            match = replace(each, refusal=next(rule.refusals(each.site, self.plain), None))
            if match.refusal is None or (rule.only_explains and rule.outer_first):
                break
        return match or (skipped if self._lists_skipped else None)

    def _branch_refusal(self, site: Site[Any], but: str | None) -> str | None:
        reason = None
        for rule in self._screen.unscreened(site.node):
            if rule.breaks is BreakKind.BRANCH and (bound := rule.match(site)):
                reasons = rule.refusals(bound, plain=False)
                if (reason := next((each for each in reasons if each is not but), None)) is None:
                    break
        return reason


def _why_never_compiled(match: Match) -> Reason | None:
    """An opt-in is wanted wherever it matches, and an explanation costs no edit."""
    rule, site = match.rule, match.site
    general = by_name if rule.only_explains else never_compiled.by_name_or_code
    sign = None if rule.cost else site.facts.guess(general)
    sign = sign or next(filter(None, map(site.guess, rule.never_compiled)), None)
    return Reason(f"{NEVER_COMPILED}: {sign}", _IF_COMPILED) if sign else None


def is_listed(name: str, patterns: Collection[str]) -> bool:
    """Whether a pattern matches a qualified name, or that of a class or function around it."""
    parts = name.split(".")
    enclosing = (".".join(parts[: end + 1]) for end in range(len(parts)))
    return any(fnmatch.fnmatchcase(n, pattern) for n in enclosing for pattern in patterns)


def _hidden_by(node: ast.AST, scope: Scope) -> Sequence[ast.AST]:
    # Positions inside f-strings are unreliable before Python 3.12.
    return node.values if isinstance(node, ast.JoinedStr) else eager_only_parts(node, scope)


def _is_read_ahead(match: Match) -> bool:
    """Whether the site has its mark, or a run showed that it needs only that."""
    site = match.site
    if reads.is_marked(site.facts, site.node):
        return True
    return match.rule.breaks in READS and marks.has(site.statement, marks.Mark.DECIDED_AHEAD)


def _held_back(match: Match) -> list[Located]:
    """The code whose sites wait for this one."""
    rule, node = match.rule, match.site.node
    is_outer_first = (
        rule.outer_first(match.site) if callable(rule.outer_first) else rule.outer_first
    )
    if not is_outer_first or (match.refusal or "").startswith(NEVER_COMPILED):
        return []
    if match.refusal:
        return [node] if rule.only_explains else []
    last = rule.fix(match.site.on_trial(), plain=False).through
    if last and isinstance(node, ast.stmt):
        following = match.site.statements_after()
        return [node, *following[: following.index(last) + 1]]
    return [node]


def _is_suppressed(site: Site[Located], rule: Rule, text: Text) -> bool:
    """A comment covers its statement, or the whole function if it stands on the `def`."""
    if not text.mentions_transpile:
        return False
    scope = site.facts.scope
    statement = scope.statement_of(site.node)
    lines = list(header_lines(statement))
    if rule.cost:
        lines += _lines_above(statement, scope, text)
        loops = (node for node in scope.ancestors(statement) if isinstance(node, ast.For))
        lines += [line for loop in loops for line in header_lines(loop)]
    facts: FunctionFacts | None = site.facts
    while facts:
        lines += header_lines(facts.scope.function)
        facts = facts.outer
    for line in lines:
        found = _SUPPRESSION.search(text.comments.get(line, ""))
        if found and (found[1] is None or rule.name in re.split(r"[\s,]+", found[1])):
            return True
    return False


def _lines_above(statement: ast.stmt, scope: Scope, text: Text) -> list[int]:
    """An opt-in may act on an earlier repair, which moved the site's comment above its new code."""
    block, top = scope.block_of(statement), statement
    for previous in reversed(block[: block.index(statement)]):
        if not (isinstance(previous, Function) and previous.name in scope.arm_names):
            break
        top = previous
    starts = {top.lineno, statement.lineno}
    return [n for line in starts for n in range(text.first_line_with_comments(line), line)]
