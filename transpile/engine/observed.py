"""Repairs one function of a module that is already imported, given what a run showed."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from transpile.analysis.evidence import Measured
from transpile.analysis.facts import functions_in
from transpile.analysis.observing import marked
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.source_lines import whole_statements
from transpile.analysis.python.syntax import Function, walk
from transpile.analysis.python.text import Text, first_line, last_line
from transpile.engine import limits, runtime_import, source_positions
from transpile.engine.focus import Focus, findings_at
from transpile.engine.function import rewrite_function
from transpile.engine.matcher import Matcher
from transpile.engine.module import BOM, parse_module, with_notes
from transpile.engine.nodes import by_type
from transpile.engine.registry import select_rules
from transpile.findings import Finding
from transpile.observations import Observation


@dataclass(frozen=True)
class Repair:
    tree: ast.Module | None
    """The module with the function replaced, at the original positions. None if nothing changed.

    It shares nodes with its `ModuleSource`, so do not change it.
    """
    before: str
    after: str
    findings: tuple[Finding, ...]
    _function: Function | None = field(default=None, repr=False, compare=False)
    _lapsed: tuple[Finding, ...] = field(default=(), repr=False, compare=False)

    @cached_property
    def site_lines(self) -> dict[int, int]:
        """Where a call of the runtime is placed at another line, the line of its site."""
        return source_positions.site_lines(self.tree) if self.tree else {}

    def at(self, line: int) -> tuple[Finding, ...]:
        """The findings of the statement, or the header of one, that covers `line`.

        A loop answers for the tests that end its iterations, and a check for its `raise`.
        Where a last resort took the site, the reasons of the other rules follow. They explain the
        break if the runtime keeps it.
        """
        findings = (*self.findings, *self._lapsed)
        return findings_at(self._function, line, findings) if self._function else ()


class ModuleSource:
    """The source of a module, parsed once. Raises RewriteError if it is not valid Python."""

    def __init__(self, source: str, runtime_name: str) -> None:
        self._text = Text(source.removeprefix(BOM))
        self._tree = parse_module(self._text.source)
        existing = runtime_import.existing_import(self._tree)
        self._module = ModuleFacts(self._tree, existing[0] if existing else runtime_name, 0)
        self._functions = list(functions_in(self._tree.body))

    def span_of(self, line: int) -> tuple[int, int] | None:
        """The first and last line of the outermost function around `line`, with decorators."""
        found = self._around(line)
        return (first_line(found[1]), last_line(found[1])) if found else None

    def repair(
        self,
        line: int,
        observed: Collection[Observation] = (),
        left: Collection[int] = (),
        *,
        ignore: Collection[str] = (),
        keep: Collection[str] = (),
        enable: Collection[str] = (),
    ) -> Repair:
        """Rewrites the outermost function around `line`, but no site at a line in `left`."""
        rules = select_rules(ignore, enable)
        if not (found := self._around(line)):
            return Repair(None, "", "", ())
        name, function, owner = found
        limits.check_nesting(function, name, *by_type(function))
        text = self._text
        before = text.source[
            text.line_start(first_line(function)) : text.line_end(last_line(function))
        ]
        matcher = Matcher(self._module, rules, False, keep, Measured(observed))
        focus = Focus(left=whole_statements(function, left))
        try:
            seen = marked(function, owner, self._module, observed, plain=False)
            outcome = rewrite_function(seen, name, owner, text, matcher, None, focus)
        except RecursionError:
            raise limits.too_deep(function.lineno) from None
        findings = tuple(sorted(with_notes(finding, rules) for finding in outcome.findings))
        lapsed = tuple(sorted(with_notes(finding, rules) for finding in outcome.lapsed))
        if not outcome.edit:
            return Repair(None, before, before, findings, function, lapsed)
        tree = copy.copy(self._tree)
        tree.body = _with_body(tree.body, function, outcome.body)
        return Repair(tree, before, outcome.edit.text, findings, function, lapsed)

    def _around(self, line: int) -> tuple[str, Function, ast.ClassDef | None] | None:
        spans = (f for f in self._functions if first_line(f[1]) <= line <= last_line(f[1]))
        return next(spans, None)


def _with_body(block: list[ast.stmt], function: Function, body: list[ast.stmt]) -> list[ast.stmt]:
    """`block`, in which `function` has `body`. Only the statements around it are copied."""
    result = list(block)
    for index, node in enumerate(block):
        if function in walk(node, stop=Function | ast.expr):
            result[index] = new = copy.copy(node)
            for name in ("body", "handlers", "cases", "orelse", "finalbody"):
                if hasattr(node, name) and node is not function:
                    setattr(new, name, _with_body(getattr(node, name), function, body))
            if isinstance(new, Function):
                new.body = body
    return result
