"""Finds the sites of a function, and asks the rules what to do about each."""

from __future__ import annotations

import ast
import fnmatch
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from transpile.analysis import marks
from transpile.analysis.facts import FunctionFacts, functions_in
from transpile.analysis.heuristics.never_compiled import is_test
from transpile.analysis.python.eager_only import eager_only_parts
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.source_lines import header_lines
from transpile.analysis.python.syntax import Function, walk
from transpile.analysis.python.text import Located, Text
from transpile.engine.screen import Screen
from transpile.findings import Finding
from transpile.rule import Reason, Rule, Site

# These compile the source or the bytecode of a function, and cannot compile the runtime.
_OTHER_COMPILER = re.compile(r"^(?!torch\.).*(jit|vectorize|\.kernel|\.func|\.function|\.script)$")
_SUPPRESSION = re.compile(r"#\s*transpile:\s*ignore(?:\[([^\]]*)\])?")
_MAY_HIDE_CODE = ast.If, ast.IfExp, ast.JoinedStr


@dataclass(frozen=True)
class Match:
    rule: Rule
    site: Site[Located]
    refusal: str | None

    def finding(self, origin: Located, text: Text, message: str, fixed: bool) -> Finding:
        column = text.column(origin.lineno, origin.col_offset) + 1
        return Finding(origin.lineno, column, self.rule.name, message, fixed)


@dataclass(frozen=True)
class Survey:
    module: ModuleFacts
    rules: Sequence[Rule]
    """Highest priority first."""
    plain: bool
    keep: Collection[str]
    screen: Screen | None = None
    _rules_by_type: dict[type, list[Rule]] = field(default_factory=dict)

    def matches(
        self, function: Function, name: str, owner: ast.ClassDef | None, text: Text
    ) -> list[Match]:
        """The sites in `function` and in the functions nested in it."""
        names_in_use = set(re.findall(r"\w+", text.segment(function))) | {self.module.runtime_name}
        return list(self._matches(function, name, owner, None, text, names_in_use))

    def looks_at(
        self, function: Function, name: str, owner: ast.ClassDef | None, has_run: bool
    ) -> bool:
        """Whether `function` can have sites. A run may show that it is compiled after all."""
        if self._is_kept(function, name):
            return False
        return has_run or not self._seems_never_compiled(function, owner)

    def _matches(
        self,
        function: Function,
        name: str,
        owner: ast.ClassDef | None,
        outer: FunctionFacts | None,
        text: Text,
        names_in_use: set[str],
        is_idle: bool = False,
    ) -> Iterator[Match]:
        if self._is_kept(function, name):
            return
        is_idle = is_idle or self._seems_never_compiled(function, owner)
        if is_idle and not any(map(_was_traced, walk(function, stop=ast.expr))):
            return
        facts = FunctionFacts(function, self.module, owner, outer)
        is_idle &= not _was_traced(function)
        passed_over: set[ast.AST] = set()
        past_repair: set[ast.AST] = set()  # Inside a break that stays, only an opt-in can help.
        is_screened_out = self.screen and facts.is_plainly_for_host
        for node in [] if is_idle or is_screened_out else facts.scope.nodes:
            if node in passed_over:
                continue
            if isinstance(node, _MAY_HIDE_CODE) and (parts := _hidden_by(node, facts.scope)):
                passed_over.update(walk(parts))
                continue
            rules = self._rules_for(type(node))
            if not rules or (self.screen and not self.screen.may_be_site(node, facts.scope)):
                continue
            rules = [rule for rule in rules if rule.cost] if node in past_repair else rules
            if rules and isinstance(node, Located):
                site = Site(node, facts, names_in_use, text.has_comment, text.starts_line)
                if match := self._judge(site, [rule for rule in rules if rule.pattern(site)], text):
                    (past_repair if match.refusal else passed_over).update(walk(_held_back(match)))
                    yield match
        for inner_name, inner, inner_owner in functions_in(function.body, f"{name}."):
            if inner not in passed_over:
                yield from self._matches(
                    inner, inner_name, inner_owner, facts, text, names_in_use, is_idle
                )

    def _rules_for(self, kind: type) -> list[Rule]:
        if kind not in self._rules_by_type:
            self._rules_by_type[kind] = [r for r in self.rules if issubclass(kind, r.node)]
        return self._rules_by_type[kind]

    def _is_kept(self, function: Function, name: str) -> bool:
        if is_listed(name, self.keep):
            return True
        decorators = (getattr(d, "func", d) for d in function.decorator_list)
        return any(_OTHER_COMPILER.search(self.module.imports.resolve(d) or "") for d in decorators)

    def _seems_never_compiled(self, function: Function, owner: ast.ClassDef | None) -> bool:
        if function.name == "__init__" and owner:
            has_forward = any(getattr(member, "name", "") == "forward" for member in owner.body)
            return has_forward or self.module.class_facts(owner).is_nn_module
        # The asserts of a test are for the test runner to explain.
        return is_test(function.name)

    def _judge(self, site: Site[Located], rules: list[Rule], text: Text) -> Match | None:
        """The first rule that can repair the site or, failing that, the last one's refusal."""
        suppressed = [rule for rule in rules if _is_suppressed(site, rule, text)]
        # To decline an opt-in or an explanation leaves the site to the ordinary rules.
        if any(not (rule.cost or rule.only_explains) for rule in suppressed):
            return None
        match = None
        for rule in (rule for rule in rules if rule not in suppressed):
            if rule.only_explains and match:
                continue
            match = Match(rule, site, self._refusal(rule, site))
            if match.refusal is None or (rule.only_explains and rule.outer_first):
                break
        return match

    def _refusal(self, rule: Rule, site: Site[Located]) -> str | None:
        is_plain = self.plain and not rule.only_explains
        if is_plain and rule.plain_replacement is None:
            return Reason(
                "there is no plain form: this repair needs transpile.runtime",
                "use the default style for this file, if it may depend on transpile",
            )
        conditions = [*rule.conditions, *(rule.plain_conditions if is_plain else ())]
        reason = next(filter(None, (condition(site) for condition in conditions)), None)
        return reason or (rule.message if rule.only_explains else None)


def is_listed(name: str, patterns: Collection[str]) -> bool:
    """Whether a pattern matches a qualified name, or that of a class or function around it."""
    parts = name.split(".")
    enclosing = (".".join(parts[: end + 1]) for end in range(len(parts)))
    return any(fnmatch.fnmatchcase(n, pattern) for n in enclosing for pattern in patterns)


def _hidden_by(node: ast.AST, scope: Scope) -> Sequence[ast.AST]:
    # Positions inside f-strings are unreliable before Python 3.12.
    return node.values if isinstance(node, ast.JoinedStr) else eager_only_parts(node, scope)


def _was_traced(node: ast.AST) -> bool:
    return marks.has(node, marks.Mark.TRACED)


def _held_back(match: Match) -> list[Located]:
    """The code whose sites wait for this one."""
    rule, node = match.rule, match.site.node
    if not rule.outer_first:
        return []
    if match.refusal:
        return [node] if rule.only_explains else []
    last = rule.replacement(replace(match.site, _names_in_use=set())).through
    if last and isinstance(node, ast.stmt):
        following = match.site._facts.scope.statements_after(node)
        return [node, *following[: following.index(last) + 1]]
    return [node]


def _is_suppressed(site: Site[Located], rule: Rule, text: Text) -> bool:
    """A comment covers its statement, or the whole function if it stands on the `def`."""
    if not text.mentions_transpile:
        return False
    scope = site._facts.scope
    statement = scope.statement_of(site.node)
    lines = list(header_lines(statement))
    if rule.cost:
        lines += _lines_above(statement, scope, text)
        loops = (node for node in scope.ancestors(statement) if isinstance(node, ast.For))
        lines += [line for loop in loops for line in header_lines(loop)]
    facts: FunctionFacts | None = site._facts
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
