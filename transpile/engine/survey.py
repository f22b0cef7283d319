"""Finds the sites of a function, and asks the rules what to do about each."""

from __future__ import annotations

import ast
import fnmatch
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from transpile.analysis.facts import FunctionFacts, functions_in
from transpile.analysis.module import ModuleFacts
from transpile.analysis.syntax import Function, walk
from transpile.engine.text import Located, Text, first_line, last_line
from transpile.rule import Rule, Site

# These compile the source or the bytecode of a function, and cannot compile the runtime.
_OTHER_COMPILER = re.compile(r"^(?!torch\.).*(jit|vectorize|\.kernel|\.func|\.function|\.script)$")
_SUPPRESSION = re.compile(r"#\s*transpile:\s*ignore(?:\[([^\]]*)\])?")


@dataclass(frozen=True)
class Match:
    rule: Rule
    site: Site[Located]
    refusal: str | None


@dataclass(frozen=True)
class Survey:
    module: ModuleFacts
    rules: Sequence[Rule]
    """Highest priority first."""
    plain: bool
    keep: Collection[str]

    def matches(
        self, function: Function, name: str, owner: ast.ClassDef | None, text: Text
    ) -> list[Match]:
        """The sites in `function` and in the functions nested in it."""
        names_in_use = set(re.findall(r"\w+", text.segment(function))) | {self.module.runtime_name}
        return list(self._matches(function, name, owner, None, text, names_in_use))

    def _matches(
        self,
        function: Function,
        name: str,
        owner: ast.ClassDef | None,
        outer: FunctionFacts | None,
        text: Text,
        names_in_use: set[str],
    ) -> Iterator[Match]:
        if self._is_left_alone(function, name, owner):
            return
        facts = FunctionFacts(function, self.module, owner, outer)
        # Positions inside f-strings are unreliable before Python 3.12.
        for node in walk(function.body, stop=Function | ast.ClassDef | ast.JoinedStr):
            rules = [rule for rule in self.rules if isinstance(node, rule.node)]
            if rules and isinstance(node, Located):
                site = Site(node, facts, names_in_use, text.has_comment)
                yield from self._judge(site, [rule for rule in rules if rule.pattern(site)], text)
        for inner_name, inner, inner_owner in functions_in(function.body, f"{name}."):
            yield from self._matches(inner, inner_name, inner_owner, facts, text, names_in_use)

    def _is_left_alone(self, function: Function, name: str, owner: ast.ClassDef | None) -> bool:
        parts = name.split(".")
        enclosing = (".".join(parts[: end + 1]) for end in range(len(parts)))
        if any(fnmatch.fnmatchcase(n, pattern) for n in enclosing for pattern in self.keep):
            return True
        if function.name == "__init__" and owner:
            return self.module.class_facts(owner).is_nn_module
        decorators = (getattr(d, "func", d) for d in function.decorator_list)
        if any(_OTHER_COMPILER.search(self.module.imports.resolve(d) or "") for d in decorators):
            return True
        # The asserts of a test are for the test runner to explain.
        return function.name.startswith("test_") and function.name != "test_step"

    def _judge(self, site: Site[Located], rules: list[Rule], text: Text) -> Iterator[Match]:
        """The first rule that can repair the site or, failing that, the last one's refusal."""
        if not rules or any(_is_suppressed(site, rule, text) for rule in rules):
            return
        for rule in rules:
            refusal = self._refusal(rule, site)
            if refusal is None:
                break
        yield Match(rule, site, refusal)

    def _refusal(self, rule: Rule, site: Site[Located]) -> str | None:
        if self.plain and rule.plain_replacement is None:
            return "there is no plain form: this repair needs transpile.runtime"
        conditions = [*rule.conditions, *(rule.plain_conditions if self.plain else ())]
        return next(filter(None, (condition(site) for condition in conditions)), None)


def _is_suppressed(site: Site[Located], rule: Rule, text: Text) -> bool:
    """A comment covers its statement, or the whole function if it stands on the `def`."""
    if "transpile" not in text.source:
        return False
    lines = list(_header_lines(site._facts.scope.statement_of(site.node)))
    facts: FunctionFacts | None = site._facts
    while facts:
        lines += _header_lines(facts.scope.function)
        facts = facts.outer
    for line in lines:
        found = _SUPPRESSION.search(text.comments.get(line, ""))
        if found and (found[1] is None or rule.name in re.split(r"[\s,]+", found[1])):
            return True
    return False


def _header_lines(statement: ast.stmt) -> range:
    body = getattr(statement, "body", None)
    end = max(body[0].lineno - 1, statement.lineno) if body else last_line(statement)
    return range(first_line(statement), end + 1)
