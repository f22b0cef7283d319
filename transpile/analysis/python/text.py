"""Source text, addressed as `ast` addresses it."""

from __future__ import annotations

import ast
import bisect
import itertools
import re
import sys
import tokenize
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

# str.splitlines also splits on form feeds, which Python does not.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_STRING_OR_COMMENT = re.compile(
    "|".join(
        [
            r"#[^\r\n]*",
            *(rf"{q * 3}[^{q}\\]*(?:(?:\\.|{q}(?!{q}{q}))[^{q}\\]*)*{q * 3}" for q in "\"'"),
            *(rf"{q}[^{q}\\]*(?:\\.[^{q}\\]*)*{q}" for q in "\"'"),
        ]
    ),
    re.DOTALL,
)
_FORMAT_SWITCH = re.compile(r"#\s*(?:fmt:\s*(off|on)|yapf:\s*(disable|enable))\b")
# Python ignores these, and libcst rejects them.
_FORM_FEED_INDENT = re.compile(r"(?<![^\r\n])[ \t\f]*\f(?=[ \t]*[^\s])")
Located = ast.stmt | ast.expr

FILENAME = "<transpile>"


def parse(source: str) -> ast.Module:
    """`ast.parse`, without repeating what the parser has to say about the user's code."""
    # `catch_warnings` is not safe in threads, and the import hook runs in any of them.
    quiet = ("ignore", None, Warning, re.compile(FILENAME), 0)
    if warnings.filters[:1] != [quiet]:
        warnings.filterwarnings("ignore", module=FILENAME)
    return ast.parse(source, FILENAME)


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Text:
    """Lines count from 1. Offsets count characters."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._lines = _LINE.findall(source)
        self._starts = [0, *itertools.accumulate(map(len, self._lines))]

    def newline_at(self, number: int) -> str:
        """What new lines end with, beside this one. A file may mix its newlines."""
        nearby = self._lines[max(number - 2, 0) : number]
        ends = (line[len(line.rstrip("\r\n")) :] for line in reversed(nearby))
        return next(filter(None, ends), "\n")

    def line(self, number: int) -> str:
        """A line without its newline."""
        return str(self._lines[number - 1].rstrip("\r\n"))

    def line_start(self, number: int) -> int:
        return self._starts[number - 1]

    def line_end(self, number: int) -> int:
        return self.line_start(number) + len(self.line(number))

    def indent(self, number: int) -> str:
        line = self.line(number)
        return line[: len(line) - len(line.lstrip(" \t\f"))].rpartition("\f")[2]

    def column(self, number: int, utf8_offset: int) -> int:
        line = self.line(number)
        return utf8_offset if line.isascii() else len(line.encode()[:utf8_offset].decode())

    def start(self, node: Located) -> int:
        return self.line_start(node.lineno) + self.column(node.lineno, node.col_offset)

    def end(self, node: Located) -> int:
        return self.line_start(last_line(node)) + self.column(
            last_line(node), node.end_col_offset or 0
        )

    def segment(self, node: Located) -> str:
        return self.source[self.start(node) : self.end(node)]

    def block(self, statements: Sequence[ast.stmt]) -> str:
        """Adjacent statements with their comments, as the indented body of a block."""
        first, last = statements[0], statements[-1]
        end = self.line_end(last_line(last)) if self.ends_line(last) else self.end(last)
        if self.is_elif(first):
            source = self.indent(first.lineno) + self.source[self.start(first) + 2 : end]
        elif self.starts_line(first):
            top = self.first_line_with_comments(self.top_line(first))
            source = self.source[self.line_start(top) : end]
        else:
            source = " " + self.source[self.start(first) : end]
        return _FORM_FEED_INDENT.sub("", source)

    def top_line(self, node: Located) -> int:
        """`first_line`, also where a line ends between an `@` and its decorator."""
        number = first_line(node)
        while getattr(node, "decorator_list", ()) and self.line(number).lstrip()[:1] != "@":
            number -= 1
        return number

    def is_elif(self, node: Located) -> bool:
        return isinstance(node, ast.If) and self.source.startswith("elif", self.start(node))

    def starts_line(self, node: Located) -> bool:
        if self.source[self.line_start(node.lineno) : self.start(node)].strip():
            return False
        above = node.lineno - 1
        return not (above and self.line(above).endswith("\\") and above not in self.comments)

    def ends_line(self, node: Located) -> bool:
        rest = self.source[self.end(node) : self.line_end(last_line(node))].strip(" \t\f;")
        return not rest or rest.startswith("#")

    @cached_property
    def comments(self) -> dict[int, str]:
        """The comment on each line that has one."""
        if "#" not in self.source:
            return {}
        if sys.version_info >= (3, 12):  # f-strings nest, and `tokenize` is no longer slow
            lines = (line.rstrip("\r\n") + "\n" for line in self._lines)
            tokens = tokenize.generate_tokens(lines.__next__)
            return {t.start[0]: t.string for t in tokens if t.type == tokenize.COMMENT}
        found = (m for m in _STRING_OR_COMMENT.finditer(self.source) if m[0].startswith("#"))
        return {bisect.bisect(self._starts, match.start()): match[0] for match in found}

    def comments_in(self, node: Located) -> list[str]:
        lines = range(first_line(node), last_line(node) + 1)
        return [self.comments[line] for line in lines if line in self.comments]

    @cached_property
    def mentions_transpile(self) -> bool:
        return "transpile" in self.source

    @cached_property
    def _format_switches(self) -> list[tuple[int, bool]]:
        if "fmt:" not in self.source and "yapf:" not in self.source:
            return []
        found = ((line, _FORMAT_SWITCH.match(text)) for line, text in self.comments.items())
        return [(line, m[1] == "off" or m[2] == "disable") for line, m in found if m]

    def is_formatting_off(self, number: int, at_start: bool = False) -> bool:
        """Whether the last `# fmt:` switch above a line is off, or else `at_start`."""
        index = bisect.bisect(self._format_switches, (number, False))
        return self._format_switches[index - 1][1] if index else at_start

    @cached_property
    def _spellings(self) -> dict[str, str]:
        words = set(re.findall(r"\w+", self.source))
        return {unicodedata.normalize("NFKC", word): word for word in sorted(words)}

    def respelt(self, code: str) -> str:
        """`code`, with names as this text spells them. The parser turns latin-1's µ into Greek."""
        if code.isascii():
            return code
        return re.sub(r"\w+", lambda word: self._spellings.get(word[0], word[0]), code)

    def has_comment(self, statement: ast.stmt) -> bool:
        """Whether a comment stands in `statement`, beside it or directly above it."""
        lines = range(self.first_line_with_comments(statement.lineno), last_line(statement) + 1)
        return any(line in self.comments for line in lines)

    def first_line_with_comments(self, number: int) -> int:
        """The first of the comment lines that stand directly above a line, or that line."""
        while number - 1 in self.comments and (
            self.line(number - 1).lstrip() == self.comments[number - 1]
        ):
            number -= 1
        return number

    def edited(self, edits: Iterable[Edit]) -> Text:
        pieces, position = [], 0
        for edit in sorted(edits):
            pieces += [self.source[position : edit.start], edit.text]
            position = edit.end
        return Text("".join([*pieces, self.source[position:]]))


def is_compound(statement: ast.stmt) -> bool:
    return hasattr(statement, "body") or isinstance(statement, ast.Match)


def first_line(node: Located) -> int:
    """Where `node` starts, counting its decorators."""
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


def last_line(node: Located) -> int:
    return node.end_lineno or node.lineno
