"""Finds the lines of a saved report in a file that may have changed since."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from transpile.analysis.facts import functions_in
from transpile.analysis.python.imports import Imports
from transpile.analysis.python.source_lines import header_lines, own_expressions
from transpile.analysis.python.syntax import Function, walk
from transpile.analysis.python.text import Text, last_line
from transpile.saved_report import SavedBreak

_FIXED = "it has been rewritten since the report"
_GONE = "the line has changed since the report; run `transpile explain` again"
_UNCLEAR = "the line has moved, and others read the same; run `transpile explain` again"
_PLAIN_REPAIRS = ("torch.where", "torch._assert_async")
_KEYWORDS = {"and", "assert", "elif", "else", "if", "not", "or", "raise", "return", "while"}


@dataclass(frozen=True)
class Named:
    """A function, with its qualified name."""

    name: str
    node: Function

    @property
    def lines(self) -> range:
        return range(self.node.lineno, last_line(self.node) + 1)


def all_functions(block: list[ast.stmt], prefix: str = "") -> Iterator[Named]:
    """Outer ones come first."""
    for name, node, _ in functions_in(block, prefix):
        yield Named(name, node)
        yield from all_functions(node.body, f"{name}.")


class Relocator:
    def __init__(self, text: Text, tree: ast.Module, sites: Sequence[SavedBreak]) -> None:
        self._text, self._imports, self._sites = text, Imports(tree), sites
        self._functions = list(all_functions(tree.body))
        self._all_lines = range(1, max(map(last_line, tree.body), default=0) + 1)

    def find(self, site: SavedBreak, is_newer: bool) -> int | str:
        """The line that `site` has now, or why it has none.

        `is_newer` says that the file was written after the report.
        """
        line, homes = site.observation.line, self._homes(site.function)
        lines = {n for home in homes for n in home.lines}
        if not homes or site.function.startswith("<"):  # It may lie outside every function.
            lines.add(line)
        same = {n for n in lines if n in self._all_lines and self._reads(n, site.source)}
        repairs = [found for home in homes for found in self._repairs_of(site.source, home.node)]
        # A repair shortens the file, which may bring a line that reads the same to this place.
        if line in same and not (repairs and is_newer):
            return line
        same.difference_update(*repairs)
        places = sorted(same | {repair.start for repair in repairs})
        alike = (s for s in self._sites if (s.function, s.source) == (site.function, site.source))
        saved = sorted({other.observation.line for other in alike})
        if len(places) == len(saved):
            found = places[saved.index(line)]
            return found if found in same else _FIXED
        return _FIXED if repairs else _UNCLEAR if same else _GONE

    def _reads(self, line: int, source: str) -> bool:
        return self._text.line(line).strip() == source

    def _homes(self, name: str) -> list[Named]:
        """The functions that may be meant. A lambda or a comprehension counts as its function."""
        parts = [part for part in name.split(".") if not part.startswith("<")]
        exact = [f for f in self._functions if f.name.split(".") == parts]
        ends = (
            f for f in self._functions if not parts or f.name.split(".")[-len(parts) :] == parts
        )
        return exact if exact and parts[1:] else list(ends)

    def _repairs_of(self, source: str, function: Function) -> Iterator[range]:
        """The lines of each statement that looks like `source` after a rewrite."""
        words = _words(source)
        is_test = source.startswith(("if ", "elif ", "while "))
        for statement in walk(function.body, stop=ast.expr):
            if not isinstance(statement, ast.stmt):
                continue
            calls = [node for node in own_expressions(statement) if self._is_repair(node)]
            parts = [part for call in calls for part in getattr(call, "args", [])[:1]]
            lines = header_lines(statement)
            whole = "\n".join(map(self._text.line, lines if calls else ()))
            texts = map(self._text.segment, parts) if is_test else [whole]
            is_own_text = whole.strip() == source
            if calls and not is_own_text and any(words <= _words(text) for text in texts):
                yield lines

    def _is_repair(self, node: ast.expr) -> bool:
        name = self._imports.resolve(node.func) if isinstance(node, ast.Call) else None
        return bool(name and (re.search(r"transpile[._]runtime\.", name) or name in _PLAIN_REPAIRS))


def _words(source: str) -> Counter[str]:
    code = re.sub(r"\s#.*", "", source)
    return Counter(word for word in re.findall(r"\w+|[<>=!]=|[<>]", code) if word not in _KEYWORDS)
